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
from optpipe.families.shared.hoisting import HOISTED_ROWS, Timeline
from optpipe.families.shared.lora import WithLoraScale, lora_scale_in
from optpipe.families.shared.staged import StagedForward
from optpipe.runtime.call import PipelineCall
from optpipe.transforms.step_cache.forecast import deciding_pass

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
        if call and hoisted and (place := self._place(call, step)):
            modulate = partial(scaled(self._modulate_ahead), step)
            encoded = hoisted.once(scaled(self.encode), tuple(step.latents.shape[2:]), *step.prompt)
            modulation = hoisted.at_step(modulate, *place, HOISTED_ROWS // len(step.latents))
            sample = self.run_pass(run, step.latents, Conditions(encoded, modulation, step.extras))
        elif deciding_pass():
            sample = self.run_pass(run, step.latents, scaled(self._conditions)(step))
        else:
            sample = run(self._unhoisted_pass, step)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def _place(self, call: PipelineCall, step: Step) -> tuple[Tensor, int] | None:
        """The call's timesteps as the denoiser gets them, and this one's index, if it is one."""
        timesteps = getattr(getattr(call.pipeline, "scheduler", None), "timesteps", None)
        if not isinstance(timesteps, Tensor) or timesteps.ndim != 1:
            return None
        timeline = call.notes.get((self, Timeline))
        if timeline is None or timeline.timesteps is not timesteps:
            timeline = Timeline(timesteps, self._as_given(timesteps, step.timestep))
            call.notes[self, Timeline] = timeline
        index = timeline.index_of(step.timestep)
        return None if index is None else (timeline.as_given, index)

    def _conditions(self, step: Step) -> Conditions:
        modulation = self.modulate(step.timestep, *step.vectors).expand(step.latents.shape[0], -1)
        encoded = self.encode(tuple(step.latents.shape[2:]), *step.prompt)
        return Conditions(encoded, modulation, step.extras)

    def _unhoisted_pass(self, step: Step) -> Tensor:
        return self.whole_pass(step.latents, self._conditions(step))

    def _modulate_ahead(self, step: Step, timesteps: Tensor) -> tuple[Tensor, ...]:
        batch = len(step.latents)
        vectors = (
            None if v is None else torch.cat([v.expand(batch, *v.shape[1:])] * len(timesteps))
            for v in step.vectors
        )
        return self.modulate(timesteps[:, None].expand(-1, batch).flatten(), *vectors).split(batch)
