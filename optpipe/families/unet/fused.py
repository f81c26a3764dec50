"""UNets: DDPM, Stable Diffusion and SDXL.

The stock forward pass still joins the parts, so residuals, added conditions and masks keep their
meaning. The parts that we know run channels-last on our kernels.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.families.shared.fused import Unsupported
from optpipe.families.shared.lora import WithLoraScale, lora_scale_in
from optpipe.families.shared.staged import StagedForward
from optpipe.families.unet import parts
from optpipe.families.unet.parts import Step
from optpipe.runtime.hooks import has_offloaded_layers
from optpipe.runtime.journal import Journal
from optpipe.runtime.weights import store_channels_last


class FusedUNet(StagedForward):
    serves_subclasses = False
    announces_blocks = True
    module: Any
    keeps_fractions = False
    """Whether the stock pass does, of a timestep that is a Python number."""

    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        yield from ()  # Each part decides for itself.

    def install(self, journal: Journal) -> None:
        super().install(journal)
        self._running = parts.Running()
        self._parts = parts.parts_of(self.module, self._running)
        for part in self._parts:
            part.install(journal)
        if not has_offloaded_layers(self.watch.model):  # The hook owns the weights' storage.
            store_channels_last(self.module, self.watch.model, journal)

    def forward(self, sample: Tensor, timestep: Any, *args: Any, **kwargs: Any) -> Any:
        if self.graphs is not None and not torch.compiler.is_compiling():
            timestep = self._as_graph_input(timestep, sample.device)
        result = super().forward(sample, timestep, *args, **kwargs)
        # Channels-last filters give such a result on the stock path too.
        if isinstance(result, tuple):
            return (result[0].contiguous(),)
        return type(result)(sample=result.sample.contiguous())

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.inner(*args, **kwargs)
        step = WithLoraScale(self.module, self._step)
        return self.stage(step, self._hoisted_tables(args, kwargs), args, kwargs)

    def _step(self, tables: list[Tensor], args: Any, kwargs: Any) -> Any:
        prompt = _prompt_in(args, kwargs)
        self._running.step = Step(self.ops, self.announce, prompt, self._keys_values(tables))
        try:
            return self.inner(*args, **kwargs)
        finally:
            self._running.step = None

    def layers_read_ahead(self) -> Iterator[nn.Module]:
        for attention in parts.prompt_readers(self._parts) if self.hoisted else ():
            yield from (attention.to_k, attention.to_v)

    def _as_graph_input(self, timestep: Any, device: torch.device) -> Tensor:
        """A number would be part of the graph, and a copy from the host would wait for the GPU."""
        if isinstance(timestep, Tensor):
            if timestep.ndim or timestep.device == device or not timestep.is_cpu:
                return timestep
            return torch.full((), timestep.item(), dtype=timestep.dtype, device=device)
        if isinstance(timestep, float) and self.keeps_fractions:
            return torch.full((), timestep, dtype=torch.float64, device=device)
        return torch.full((), int(timestep), device=device)

    def _hoisted_tables(self, args: Any, kwargs: Any) -> list[Tensor]:
        """Cross-attention's keys and values, stacked so that a graph has few inputs to copy."""
        prompt, tables = _prompt_in(args, kwargs), []
        if not (self.hoisted and isinstance(prompt, Tensor)):
            return []
        if self.module.encoder_hid_proj is None:  # Else the blocks see another prompt.
            with suppress(Unsupported):
                scale = lora_scale_in(kwargs.get("cross_attention_kwargs"))
                project = WithLoraScale(self.module, self._project_prompt, scale)
                if hoisted := self.hoisted_for([prompt], scale):
                    tables = hoisted.once(project, prompt)
        if not torch.compiler.is_compiling():
            how_often = "once" if tables else "at each step"
            self.monitor.notes["hoist_conditioning"] = f"latest call: keys and values {how_often}"
        return tables

    def _project_prompt(self, prompt: Tensor) -> list[Tensor]:
        project = parts.project_keys_values
        return [
            torch.stack([part for reader in readers for part in project(reader, prompt)])
            for readers in self._readers_by_width()
        ]

    def _readers_by_width(self) -> list[list[nn.Module]]:
        groups: dict[int, list[nn.Module]] = {}
        for attention in parts.prompt_readers(self._parts):
            groups.setdefault(attention.inner_dim, []).append(attention)
        return list(groups.values())

    def _keys_values(self, tables: list[Tensor]) -> dict[nn.Module, Any]:
        if not tables:
            return {}
        return {
            reader: pair.unbind()
            for readers, table in zip(self._readers_by_width(), tables, strict=True)
            for reader, pair in zip(readers, table.unflatten(0, (-1, 2)), strict=True)
        }


class FusedPromptedUNet(FusedUNet):
    """It has cross-attention, whose keys and values are the same at every step."""

    rules = (*FusedUNet.rules, "hoist_conditioning")
    keeps_fractions = True


def _prompt_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[2] if len(args) > 2 else kwargs.get("encoder_hidden_states")
