"""Quantizing a network's layers as their weights arrive, so that it is never whole in 16 bits."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.loading.options import Options
from optpipe.loading.pages import drop_clean_pages
from optpipe.rules import Site
from optpipe.rules.concat_qkv import ConcatQkv
from optpipe.rules.quantize import Quantize
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.shapes import Shapes
from optpipe.runtime.target import Target, denoisers_in
from optpipe.runtime.weights import checksums, leave_mapped_files
from optpipe.transforms.join_linears import JoinedLayers, joinable_layers
from optpipe.transforms.quantize.conversion import (
    encode_weight,
    layout_for,
    make_empty,
    release_host_memory,
)
from optpipe.transforms.quantize.experts import layer_at
from optpipe.transforms.quantize.layers import QuantizedLayer
from optpipe.transforms.quantize.sites import FORMATS, Layer, find_layers, guard_fusing

BARE = "model"
"""What rules call a model that is in no pipeline."""
_DROPS = 32
"""How often, in all, the pages that were read are given back."""


def placeholder(like: Tensor) -> Tensor:
    """It has a shape and a dtype, and takes no memory."""
    return torch.empty((), dtype=like.dtype, device="cpu").expand(like.shape)


@dataclass
class _Alone:
    """A pipeline of one network: the others may not be built yet."""

    components: dict[str, nn.Module]


class Quantizer:
    """For one network: `plan` it while it is empty, `take` each planned weight, and `finish`."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.planned: dict[str, type[QuantizedLayer]] = {}
        """By the key of the weight."""
        self.files: Iterable[str | Path] = ()
        """Those that the weights are mapped from."""
        self.saved_bytes = 0
        self._taken: dict[str, tuple[Tensor, dict[str, Tensor], list[int]]] = {}
        self._total = self._read = 0

    def plan(self, model: nn.Module, tied: Collection[str] = ()) -> "Quantizer":
        """Choose the layers that `optimize` would. `tied` are keys that will be tied later."""
        rule = next((r for r in self.options.rules if isinstance(r, Quantize)), None)
        pipeline: Any = model if self.name == BARE else _Alone({self.name: model})
        if rule is None or self.name not in (rule.components or denoisers_in(pipeline)):
            return self
        with Journal() as journal:
            _leave_meta(model, journal)
            target = Target(pipeline, {self.name: model}, Monitor(False), Shapes())
            groups = _groups(target, model, self.options)
            layers = [
                replace(layer, device=self.options.device, group=groups.get(layer.module))
                for layer in find_layers(target, self.name, rule.format_of)
            ]
        left = rule.reasons_to_leave(layers)
        for layer in layers:
            if not (left[layer.module] or layer.why_not_on_device or layer.key in tied):
                self._add(layer.key, layer)
        return self

    def _add(self, key: str, layer: Layer) -> None:
        kind = self.planned[key] = FORMATS[layer.format][type(layer.module)]
        weight = layer.module.weight
        layout = layout_for(kind, weight).values()
        self.saved_bytes += weight.nbytes - sum(prod(shape) * dt.itemsize for shape, dt in layout)
        self._total += weight.numel()

    def take(self, key: str, weight: Tensor) -> Tensor:
        """Encode a weight that has its final dtype. Returns its placeholder, until `finish`."""
        weight = weight.detach().to(self.options.device)
        buffers = encode_weight(self.planned[key], weight)
        buffers = {name: buffer.to(self.options.home) for name, buffer in buffers.items()}
        self._taken[key] = placeholder(weight), buffers, checksums(weight)
        self._read += weight.numel()
        if self._read * _DROPS > self._total:
            self._read = 0
            drop_clean_pages(self.files)
            release_host_memory()
        return self._taken[key][0]

    def finish(self, model: nn.Module) -> None:
        if not self._taken:
            return
        for key, (shaped, buffers, sums) in self._taken.items():
            layer = layer_at(model, key.removesuffix(".weight"))
            layer.weight = nn.Parameter(shaped, layer.weight.requires_grad)
            make_empty(layer, self.planned[key], self.options.home, buffers)
            layer.mark_loaded(sums)
        self._taken.clear()
        guard_fusing(model, Journal())
        if self.options.home.type == "cpu":
            leave_mapped_files(model)


def _leave_meta(model: nn.Module, journal: Journal) -> None:
    """Rules pass over a weight on the meta device, as one that is offloaded."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old.is_meta:
                new = made.setdefault(old, nn.Parameter(placeholder(old), old.requires_grad))
                journal.set(module, name, new)


def _groups(target: Target, model: nn.Module, options: Options) -> dict[nn.Module, JoinedLayers]:
    """The layers that `concat_qkv` will join, which are quantized together or not at all."""
    rules = (rule for rule in options.rules if isinstance(rule, ConcatQkv))
    sites = (site for rule in rules for site in rule.match(target) if isinstance(site, Site))
    groups = (JoinedLayers(each, model) for site in sites for each in joinable_layers(site.subject))
    return {layer: group for group in groups for layer in group.layers}
