"""Finding a network's linear layers, and what stands in the way of quantizing each."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from optpipe.errors import InputError
from optpipe.runtime.hooks import has_offloaded_layers
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import has_foreign_forward, overrides_of
from optpipe.runtime.placeholders import NO_WRITES
from optpipe.runtime.placement import execution_device, on_execution_device
from optpipe.runtime.target import Target
from optpipe.transforms.quantize.fp8 import Fp8Linear
from optpipe.transforms.quantize.int4 import Int4Conv1D, Int4Linear
from optpipe.transforms.quantize.int8 import Int8Conv1D, Int8Linear
from optpipe.transforms.quantize.layers import QuantizedLayer, quantize_layer
from optpipe.transforms.quantize.widened import restore_widened

FORMATS: dict[str, dict[type, type[QuantizedLayer]]] = {
    "fp8": {nn.Linear: Fp8Linear},
    "int8": {nn.Linear: Int8Linear, Conv1D: Int8Conv1D},
    "int4": {nn.Linear: Int4Linear, Conv1D: Int4Conv1D},
}


@runtime_checkable
class _Joined(Protocol):
    group: Any


@dataclass(frozen=True)
class Layer:
    path: str
    module: Any
    model: nn.Module
    format: str
    device: torch.device
    group: Any
    """The `JoinedLayers` that it is one of, if any."""
    unsupported_reason: str | None

    @property
    def why_not_on_device(self) -> str | None:
        return FORMATS[self.format][nn.Linear].why_not_on(self.device)

    @property
    def note(self) -> str:
        caveat = FORMATS[self.format][nn.Linear].caveat_on(self.device)
        return f"{self.format}, {caveat}" if caveat else self.format

    @property
    def is_loaded(self) -> bool:
        """Whether it was loaded in this format, from an export or layer by layer."""
        return type(self.module) in FORMATS[self.format].values() and self.module.is_loaded

    def quantize(self, journal: Journal | None) -> None:
        with on_execution_device(self.module):  # A CPU is slow, and may round otherwise.
            quantize_layer(self.module, FORMATS[self.format][type(self.module)], journal)
        if journal:
            journal.on_undo(partial(restore_widened, self.module, self.model, self.path))
        if self.group is not None:
            self.group.views()  # Joins the quantized weights, once the whole group has them.


def guard_fusing(model: Any, journal: Journal) -> None:
    """A quantized layer refuses to be fused by itself, but by then the plain ones before it are."""
    # On the instance, since `from_pipe` takes only models of the exact class.
    if hasattr(model, "fuse_lora") and "fuse_lora" not in vars(model):
        journal.set(model, "fuse_lora", _FuseLora(model))


@dataclass
class _FuseLora:
    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layers = (getattr(module, "base_layer", None) for module in self.model.modules())
        if any(isinstance(layer, QuantizedLayer) for layer in layers):
            raise InputError(NO_WRITES)
        return type(self.model).fuse_lora(self.model, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FuseLora":
        return _FuseLora(copy.deepcopy(self.model, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has no quantized layer, and gets the stock method."""
        return getattr, (self.model, "fuse_lora")


def find_layers(target: Target, name: str, format_of: Callable[[str], str]) -> Iterator[Layer]:
    """A layer under a LoRA goes by the path that it had before."""
    model = target.models[name]
    modules: dict[str, Any] = dict(model.named_modules(prefix=name))
    owners = Counter(id(p) for module in modules.values() for p in module.parameters(recurse=False))
    offloaded = has_offloaded_layers(model)

    def unsupported_reason(path: str, layer: Any, format: str) -> str | None:
        if ".lora_" in path:
            return "in adapters"
        if offloaded:
            return "offloaded"
        if isinstance(layer, QuantizedLayer):
            is_done = layer.is_loaded and type(layer) in FORMATS[format].values()
            return None if is_done else "quantized already"
        if type(layer) not in FORMATS[format] or type(layer.weight) is not nn.Parameter:
            return "of another kind"
        if has_foreign_forward(layer):
            return "wrapped by a hook"
        if owners[id(layer.weight)] > 1:
            return "tied"
        if getattr(modules.get(path.removesuffix(".base_layer")), "merged", False):
            return "under a fused LoRA"
        if layer.weight.numel() == 0:
            return "empty"
        kind = FORMATS[format][type(layer)]
        return kind.why_not_for(*kind.orient(layer.weight).shape)

    for path, module in modules.items():
        if isinstance(module, nn.Linear | Conv1D):
            group = next((o.group for o in overrides_of(module) if isinstance(o, _Joined)), None)
            device = torch.device("cpu") if offloaded else execution_device(module)
            format = format_of(path)
            why_not = unsupported_reason(path, module, format)
            yield Layer(
                path.removesuffix(".base_layer"), module, model, format, device, group, why_not
            )
