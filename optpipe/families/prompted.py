"""What FLUX, SD3 and PixArt share: a pass, split by how often each part must run.

`encode` follows from the prompt and the size, and runs once a call. `modulate` follows from the
timestep, and runs for many steps at once. Only the blocks read the latents.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.utils import USE_PEFT_BACKEND, scale_lora_layers, unscale_lora_layers
from torch import Tensor, nn

from optpipe.families.blocks import DiffusionTransformer
from optpipe.families.lean import Unsupported
from optpipe.families.staged import StagedForward
from optpipe.families.step_cache import StepCache
from optpipe.runtime.call import PipelineCall

HOISTED_ROWS = 32  # Steps times batch, hoisted at once: 68 MB of modulation for FLUX.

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


@dataclass(frozen=True)
class _WithLoraScale:
    """Equal ones share a graph. The scale is undone before the watch can see it."""

    model: nn.Module
    scale: float
    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        if self.scale == 1 or not USE_PEFT_BACKEND:
            return self.function(*args)
        scale_lora_layers(self.model, self.scale)
        try:
            return self.function(*args)
        finally:
            unscale_lora_layers(self.model, self.scale)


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
        others = dict(attention_kwargs or {})
        lora_scale = others.pop("scale", 1.0)
        if others:
            raise Unsupported(f"the attention was given {', '.join(others)}")

        def run(function: Callable[..., Any], *args: Any) -> Any:
            return self.stage(_WithLoraScale(self.module, lora_scale, function), *args)

        call, constant = self.pipeline_call(), (*step.prompt, *step.vectors)
        shape = step.latents.shape
        notes = self.hoisted_notes(constant, shape, lora_scale)
        if call is None or (notes is None and self.schedule is None):
            sample = run(self._whole_pass, step)
            if self.schedule and not torch.compiler.is_compiling():
                self.monitor.notes["cache_steps"] = "latest call: not by an optimized pipeline"
        else:
            condition = _WithLoraScale(self.module, lora_scale, self._conditions)
            conditions = condition(step, call, notes)
            if self.schedule is None:
                sample = run(self._all_blocks, step.latents, conditions)
            else:
                branch = call.branch((StepCache, self.watch.version, shape), constant)
                if "cache" not in branch:
                    branch["cache"] = self.step_cache(self, call.count_steps())
                sample = branch["cache"].denoise(run, step.latents, conditions)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def _whole_pass(self, step: Step) -> Tensor:
        return self._all_blocks(step.latents, self._conditions(step))

    def _all_blocks(self, latents: Tensor, conditions: Conditions) -> Tensor:
        h = self.deepen(self.enter(latents, conditions)[1], conditions)
        return self.leave(h, conditions, tuple(latents.shape[2:]))

    def _conditions(
        self, step: Step, call: PipelineCall | None = None, notes: dict[str, Any] | None = None
    ) -> Conditions:
        modulation = None
        if call is not None and notes is not None:
            modulation = self._hoisted_modulation(step, call.pipeline.scheduler.timesteps, notes)
        if modulation is None:
            modulation = self.modulate(step.timestep, *step.vectors)
        notes = {} if notes is None else notes
        if "encoded" not in notes:
            notes["encoded"] = self.encode(tuple(step.latents.shape[2:]), *step.prompt)
        modulation = modulation.expand(step.latents.shape[0], -1)
        return Conditions(notes["encoded"], modulation, step.extras)

    def _hoisted_modulation(
        self, step: Step, timesteps: Tensor, notes: dict[str, Any]
    ) -> Tensor | None:
        """None if the step's timestep is not one of the scheduler's."""
        if notes.get("timesteps") is not timesteps:
            notes.update(timesteps=timesteps, given=self._as_given(timesteps, step.timestep))
            notes.update(rows={}, values=None)
        index = _index_of(step.timestep, notes)
        if index is not None and index not in notes["rows"]:
            batch = len(step.latents)
            coming = notes["given"][index : index + max(HOISTED_ROWS // batch, 1)]
            vectors = (
                None if v is None else torch.cat([v.expand(batch, *v.shape[1:])] * len(coming))
                for v in step.vectors
            )
            table = self.modulate(coming[:, None].expand(-1, batch).flatten(), *vectors)
            notes["rows"] = dict(enumerate(table.split(batch), index))
        return notes["rows"].get(index)


def _index_of(timestep: Tensor, notes: dict[str, Any]) -> int | None:
    given = notes["given"]
    index = (timestep.data_ptr() - given.data_ptr()) // given.itemsize
    is_one_value = timestep.numel() == 1 or not any(timestep.stride())
    if is_one_value and given.is_contiguous() and 0 <= index < len(given):
        return index  # It is a view, so nothing waits for the GPU.
    values = notes["values"] = notes["values"] or given.tolist()
    first, *others = set(timestep.flatten().tolist())
    return values.index(first) if first in values and not others else None
