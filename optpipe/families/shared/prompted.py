"""What FLUX, SD3 and PixArt share: a pass, split by how often each part must run.

`encode` follows from the prompt and the size, and runs once a call. `modulate` follows from the
timestep, and runs for many steps at once. Only the blocks read the latents.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from optpipe.families.shared.blocks import DiffusionTransformer
from optpipe.families.shared.hoisting import HOISTED_ROWS, Hoisted, Timeline
from optpipe.families.shared.lora import WithLoraScale, lora_scale_in
from optpipe.families.shared.staged import StagedForward
from optpipe.runtime.call import PipelineCall
from optpipe.transforms.step_cache.cache import NOISY_STEPS, StepCache

UNKNOWN_STEPS = "latest call: nothing skipped, as its timesteps are not its scheduler's"

Tensors = tuple[Tensor | None, ...]


class Step(NamedTuple):
    """The denoiser's arguments, by what reads them."""

    latents: Tensor
    timestep: Tensor
    prompt: Tensors
    """For `encode`."""
    vectors: Tensors
    """For `modulate`, with a row for each image."""
    extras: Any = None
    """For the blocks. They may differ at every step, as ControlNet's residuals do."""


class Conditions(NamedTuple):
    encoded: Any
    modulation: Tensor
    """[batch, features]: every layer's side by side, so that a graph copies one input."""
    extras: Any


class PromptedTransformer(StagedForward, DiffusionTransformer):
    step_cache = StepCache

    def encode(self, size: tuple[int, ...], *prompt: Any) -> Any:
        raise NotImplementedError

    def modulate(self, timestep: Tensor, *vectors: Any) -> Tensor:
        """The shifts, scales and gates of each of `_modulated`, side by side."""
        raise NotImplementedError

    def _modulated(self) -> Iterator[tuple[nn.Module, int]]:
        """Each module that is modulated, and the width of its part."""
        raise NotImplementedError

    def _as_given(self, timesteps: Tensor, like: Tensor) -> Tensor:
        """The scheduler's timesteps, as the pipeline hands them to the denoiser."""
        return timesteps.to(like)

    def _modulation(self, conditions: Conditions) -> dict[nn.Module, Tensor]:
        modules, widths = zip(*self._modulated(), strict=True)
        return dict(zip(modules, conditions.modulation.split(list(widths), 1), strict=True))

    def _denoise(self, step: Step, attention_kwargs: Any, return_dict: bool) -> Any:
        lora_scale = lora_scale_in(attention_kwargs)
        scaled = partial(WithLoraScale, self.module, scale=lora_scale)

        def run(function: Callable[..., Any], *args: Any) -> Any:
            return self.stage(scaled(function), *args)

        call, constant = self.pipeline_call(), (*step.prompt, *step.vectors)
        hoisted = self.hoisted_for(constant, step.latents.shape, lora_scale)
        skips = bool(self.schedule and call and "cache_steps" in call.rules)
        if call and skips and call.adds_noise:
            skips, self.monitor.notes["cache_steps"] = False, NOISY_STEPS
        timeline = self._timeline(call, step) if call and (skips or hoisted) else None
        if timeline is None:
            sample = run(self._whole_pass, step)
            if skips:
                self.monitor.notes["cache_steps"] = UNKNOWN_STEPS
        else:
            ahead = HOISTED_ROWS // len(step.latents) if hoisted else 1
            hoisted, modulate = hoisted or Hoisted(), partial(scaled(self._modulate_ahead), step)
            encoded = hoisted.once(scaled(self.encode), tuple(step.latents.shape[2:]), *step.prompt)
            modulation = hoisted.at_step(modulate, timeline.as_given, timeline.index, ahead)
            conditions = Conditions(encoded, modulation, step.extras)
            if call and skips:
                kind = timeline.earlier_passes, self.watch.version, step.latents.shape, lora_scale
                tally = None if timeline.earlier_passes else call.notes.setdefault(self, [])
                cache = call.branch((self, *kind), constant, partial(self.step_cache, self, tally))
                sample = cache.denoise(*timeline.progress(), run, step.latents, conditions)
            else:
                sample = run(self._all_blocks, step.latents, conditions)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def _timeline(self, call: PipelineCall, step: Step) -> Timeline | None:
        timesteps = getattr(getattr(call.pipeline, "scheduler", None), "timesteps", None)
        if not isinstance(timesteps, Tensor) or timesteps.ndim != 1:
            return None
        timeline = call.notes.get((self, Timeline))
        if timeline is None or timeline.timesteps is not timesteps:
            timeline = Timeline(timesteps, self._as_given(timesteps, step.timestep))
            call.notes[self, Timeline] = timeline
        return timeline if timeline.arrive(step.timestep) else None

    def _whole_pass(self, step: Step) -> Tensor:
        modulation = self.modulate(step.timestep, *step.vectors).expand(step.latents.shape[0], -1)
        encoded = self.encode(tuple(step.latents.shape[2:]), *step.prompt)
        return self._all_blocks(step.latents, Conditions(encoded, modulation, step.extras))

    def _all_blocks(self, latents: Tensor, conditions: Conditions) -> Tensor:
        h = self.other_blocks(self.first_block(latents, conditions)[1], conditions)
        return self.head(h, conditions, tuple(latents.shape[2:]))

    def _modulate_ahead(self, step: Step, timesteps: Tensor) -> tuple[Tensor, ...]:
        batch = len(step.latents)
        vectors = (
            None if v is None else torch.cat([v.expand(batch, *v.shape[1:])] * len(timesteps))
            for v in step.vectors
        )
        return self.modulate(timesteps[:, None].expand(-1, batch).flatten(), *vectors).split(batch)
