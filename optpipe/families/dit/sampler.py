"""`DiTPipeline.__call__`, arranged so that conditioning can be hoisted and the loop captured.

It keeps stock's habits, since they decide the result: the scheduler sees both guidance halves,
steps from the scaled input, and draws from the global generator.
"""

import copy
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from diffusers import DiTPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from optpipe.families.dit import NULL_LABEL
from optpipe.families.dit.fused import FusedDiT
from optpipe.families.shared.hoisting import Hoisted
from optpipe.families.shared.modulated import ModulatedTransformer
from optpipe.models.labels import checked_labels
from optpipe.runtime.call import current_call, loop_observer
from optpipe.runtime.override import find_override
from optpipe.runtime.placement import execution_device, is_placed, model_hook, onloaded_for
from optpipe.runtime.probe import fingerprint, uncapturable_in_scheduler
from optpipe.runtime.target import Target
from optpipe.runtime.watch import is_hooked, is_offloaded, unsupported_context
from optpipe.transforms.cuda_graphs import cuda
from optpipe.transforms.cuda_graphs.graphs import Deferred, GraphCache, NotCapturable, graphs_of
from optpipe.transforms.step_cache.clock import Clock
from optpipe.transforms.step_cache.denoiser import CachedSteps, Tally
from optpipe.transforms.step_cache.forecast import Forecast
from optpipe.transforms.step_cache.schedule import Schedule

HOISTED_ROWS = 128  # Steps times batch, hoisted at once: 50 MB of modulation for DiT-XL.

Predictor = Callable[[int, Tensor], Tensor]
"""From a step's number and its latents to the model's output."""


class DiTSampler:
    """A subclass serves another pipeline with the same loop, but its own labels and guidance."""

    pipeline_class: Any = DiTPipeline
    family: type[ModulatedTransformer] = FusedDiT

    def __init__(self, target: Target) -> None:
        self.target = target
        self.transformer: Any = target.models["transformer"]
        self.watch = target.watch("transformer")
        self.fused = find_override(self.transformer, self.family)
        self.cached = find_override(self.transformer, CachedSteps)
        """`cache_steps` sets it, if that comes later."""
        self.max_loop_steps = 0
        self._schedule: Schedule | None = None
        """Of the steps that the current call skips."""
        self._captured_version = 0
        self._latest_call: Hashable = None
        self._latest_key: Hashable = None
        self._is_deferred = False

    @property
    def pipe(self) -> Any:
        """Not kept: the transformer holds this sampler, and may outlive its pipeline."""
        return self.target.pipeline

    @torch.no_grad()
    def __call__(
        self,
        class_labels: Any,
        guidance_scale: float = 4.0,
        generator: Any = None,
        num_inference_steps: int = 50,
        output_type: str | None = "pil",
        return_dict: bool = True,
    ) -> Any:
        pipe, config = self.pipe, self.transformer.config
        labels = checked_labels(class_labels, *self._label_rows_and_null(), guidance_scale > 1)
        if unsupported := self._unsupported_reason():
            self.target.monitor.fall_back(unsupported)
            if self.target.graphs is not None:
                self.target.graphs.report("eager")  # Until a graph of a step says otherwise.
            return self.target.call_stock(
                class_labels,
                guidance_scale,
                generator,
                num_inference_steps,
                output_type,
                return_dict,
            )
        # The pipeline's own device and dtype properties walk every module, for milliseconds.
        weight = next(filter(Tensor.is_floating_point, self.transformer.parameters()))
        shape = (len(class_labels), config.in_channels, config.sample_size, config.sample_size)
        with cuda.capture_lock:
            noise = randn_tensor(shape, generator, execution_device(self.transformer), weight.dtype)
        pipe.scheduler.set_timesteps(num_inference_steps)
        # Guidance is a tensor, so that one graph serves every scale.
        guidance = torch.tensor([guidance_scale], dtype=torch.float32)
        with onloaded_for(self.transformer, noise, labels):
            latents = self._sample_fastest(noise, labels, pipe.scheduler.timesteps, guidance)

        images = pipe.vae.decode(1 / pipe.vae.config.scaling_factor * latents).sample
        pipe.maybe_free_model_hooks()  # Before the copy to the host, while the GPU still works.
        images = _convert(pipe, (images / 2 + 0.5).clamp(0, 1), output_type)
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    def _unsupported_reason(self) -> str | None:
        if self.pipe.transformer is not self.transformer:
            return "transformer was replaced (call optimize again)"
        if is_placed(self.transformer) and model_hook(self.transformer):
            if self.transformer._forward_hooks or self.transformer._forward_pre_hooks:
                return "transformer has a hook"
        elif is_offloaded(self.transformer):
            return "transformer is offloaded"
        elif is_hooked(self.transformer):
            return "transformer has a hook"
        has_moved = next(self.transformer.parameters()).device not in self.watch.devices
        if self._captured_version == self.watch.version and not has_moved:
            return unsupported_context()  # The rest is checked after the launch.
        if self.fused:
            return self.fused.unsupported_reason()
        return self.watch.refresh().unsupported_reason or unsupported_context()

    def _label_rows_and_null(self) -> tuple[int, int]:
        return self.pipe.transformer.config.num_embeds_ada_norm + 1, NULL_LABEL

    def _for_scheduler(self, output: Tensor, channels: int, scheduler: Any) -> Tensor:
        """The channels that the scheduler gets: the noise, without any learned variance."""
        return output[:, :channels] if output.shape[1] // 2 == channels else output

    def _guide(self, output: Tensor, scale: Tensor) -> Tensor:
        conditional, null = output.chunk(2)
        return torch.cat([null + (scale * (conditional - null)).to(null.dtype)] * 2)

    def _sample_fastest(self, noise: Tensor, *conditions: Tensor) -> Tensor:
        """The whole loop as one graph if possible; otherwise step by step."""
        cached = self.cached
        schedule = cached.schedule if cached and cached.skips_in(current_call.get()) else None
        self._schedule = schedule
        self._is_deferred = False
        is_adaptive = schedule and schedule.threshold is not None
        graphs = graphs_of(self.target)
        if graphs is not None and self.max_loop_steps > 0 and not is_adaptive:
            try:
                return self._sample_in_one_graph(graphs, noise, *conditions)
            except Deferred as reason:
                self._is_deferred = True  # The next call will need no graph of a step.
                graphs.report(str(reason))
            except NotCapturable as error:
                self.target.monitor.fall_back(f"no graph of the whole loop, since {error}")
        labels, timesteps, guidance = (tensor.to(noise.device) for tensor in conditions)
        steps = self._steps(
            self.pipe.scheduler, noise, labels, timesteps, guidance, step_by_step=True
        )
        return deque(steps, maxlen=1)[0][1]

    def _sample_in_one_graph(self, graphs: GraphCache, *inputs: Tensor) -> Tensor:
        scheduler = self.pipe.scheduler
        steps = len(scheduler.timesteps)
        if steps > self.max_loop_steps:
            raise NotCapturable(f"it has more than max_loop_steps ({self.max_loop_steps}) steps")
        outline = self, self._label_rows_and_null(), self._schedule

        def key() -> Hashable:
            return outline, fingerprint([type(scheduler), vars(scheduler)])

        def is_current() -> bool:
            return key() == self._latest_key and self.watch.is_current()

        # The key takes long to make, so the last one is tried first, and checked during the replay.
        if self._latest_call != (call := (outline, id(scheduler), steps)):
            self._latest_call, self._latest_key = call, key()
        trace = graphs.run_ahead(self._latest_key, self.watch, inputs, is_current)
        if trace is None:
            self._latest_key = key()
            self.watch.refresh()
            if unsupported := self._unsupported_reason():
                raise NotCapturable(unsupported)
            trace = graphs.run(
                self._latest_key,
                self.watch,
                function=partial(self._trace, scheduler, None),
                warm_up=partial(self._trace, scheduler, 2),
                inputs=inputs,
                uncapturable_reason=lambda: uncapturable_in_scheduler(scheduler, inputs[0]),
            )
            self._captured_version = self.watch.version
        graphs.report("whole loop")
        if self._schedule:  # A replay counts nothing.
            distinct = Clock(scheduler, steps).steps
            skipped = distinct - len(self._schedule.computed(distinct))
            Tally(self.target.monitor).report(skipped, distinct)
        with self.pipe.progress_bar(total=steps) as progress:
            progress.update(steps)
        if observe := loop_observer.get():
            for step in zip(*trace, strict=True):
                observe(*step)
        return trace[1][-1]

    def _trace(self, scheduler: Any, stop: int | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Every step is kept, so that the graph that is judged is the one that serves."""
        # The scheduler's own code is recorded, on a copy because stepping changes it.
        steps = islice(self._steps(copy.deepcopy(scheduler), *inputs), stop)
        return tuple(map(torch.stack, zip(*steps, strict=True)))

    def _steps(
        self,
        scheduler: Any,
        noise: Tensor,
        labels: Tensor,
        timesteps: Tensor,
        guidance: Tensor,
        *,
        step_by_step: bool = False,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """What the scheduler is given at each step, and the latents that it makes."""
        batch, channels = noise.shape[:2]
        guided = len(labels) > batch
        predict = self._predictor(timesteps, labels, noise.dtype, step_by_step)
        if self._schedule:
            predict = self._skipping(predict, scheduler, self._schedule)
        progress = self.pipe.progress_bar if step_by_step else iter
        latents = noise
        for step, timestep in enumerate(progress(scheduler.timesteps)):
            if guided:
                latents = torch.cat([latents[:batch]] * 2)
            latents = scheduler.scale_model_input(latents, timestep)
            output = self._for_scheduler(predict(step, latents), channels, scheduler)
            if guided:
                output = self._guide(output, guidance)
            latents = scheduler.step(output, timestep, latents).prev_sample
            yield output[:batch], latents[:batch]

    def _predictor(
        self, timesteps: Tensor, labels: Tensor, dtype: torch.dtype, step_by_step: bool
    ) -> Predictor:
        fused = self.fused
        if fused is None or not fused.hoisted or (step_by_step and fused.unsupported_reason()):
            return lambda step, latents: (
                self.transformer(
                    latents, timestep=timesteps[step].expand(len(labels)), class_labels=labels
                ).sample
            )
        run = self._in_a_graph if step_by_step else operator.call
        hoisted = Hoisted()
        modulate = partial(fused.modulation_table, labels=labels, dtype=dtype)

        def denoise(step: int, latents: Tensor) -> Tensor:
            row = hoisted.at_step(modulate, timesteps, step, HOISTED_ROWS // len(labels))
            if step_by_step and self.target.graphs is not None:
                self.watch.refresh()
            return fused.run_pass(run, latents, row)

        return denoise

    def _skipping(self, predict: Predictor, scheduler: Any, schedule: Schedule) -> Predictor:
        clock, tally = Clock(scheduler, len(scheduler.timesteps)), Tally(self.target.monitor)
        forecasts: dict[int, Forecast] = defaultdict(lambda: Forecast(schedule, scheduler))

        def denoise(step: int, latents: Tensor) -> Tensor:
            forecast = forecasts[clock.arrive(self, scheduler.timesteps[step])]
            output, skipped = forecast.step(
                clock.step, clock.steps, partial(predict, step, latents)
            )
            tally.add(clock.step, skipped)
            return output

        return denoise

    def _in_a_graph(self, function: Callable[..., Any], *args: Any) -> Any:
        graphs = graphs_of(self.target)
        if graphs is None or self._is_deferred:
            return function(*args)
        return graphs.step(
            replay=lambda: graphs.call(function, self.watch, args, {}, probe=False),
            eager=lambda: function(*args),
        )


def _convert(pipe: Any, images: Tensor, output_type: str | None) -> Any:
    if output_type == "pt":
        return images
    pixels = images.permute(0, 2, 3, 1).float()
    if output_type != "pil":
        return pixels.cpu().numpy()
    if pipe.numpy_to_pil is not DiTPipeline.numpy_to_pil:
        return pipe.numpy_to_pil(pixels.cpu().numpy())
    # Stock's rounding, done before the copy so that a quarter of the bytes cross.
    as_bytes = (pixels * 255).round().to(torch.uint8).contiguous().squeeze(-1)
    return [Image.fromarray(image) for image in as_bytes.cpu().numpy()]
