"""Finding a network's linear layers and stacked experts, and what keeps each unquantized."""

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
from optpipe.transforms.experts.routers import routers_beside
from optpipe.transforms.experts.stacked import experts_in, has_known_form, is_experts
from optpipe.transforms.quantize import experts
from optpipe.transforms.quantize.conversion import quantize_layer
from optpipe.transforms.quantize.experts import Stack, TransposedStack
from optpipe.transforms.quantize.fp8 import Fp8Linear
from optpipe.transforms.quantize.int4 import Int4Conv1D, Int4Linear
from optpipe.transforms.quantize.int8 import Int8Conv1D, Int8Linear
from optpipe.transforms.quantize.layers import QuantizedLayer
from optpipe.transforms.quantize.widened import restore_widened

FORMATS: dict[str, dict[type, type[QuantizedLayer]]] = {
    "fp8": {nn.Linear: Fp8Linear},
    "int8": {
        nn.Linear: Int8Linear,
        Conv1D: Int8Conv1D,
        Stack: experts.Int8Stack,
        TransposedStack: experts.Int8TransposedStack,
    },
    "int4": {
        nn.Linear: Int4Linear,
        Conv1D: Int4Conv1D,
        Stack: experts.Int4Stack,
        TransposedStack: experts.Int4TransposedStack,
    },
}
_RESCALED_BY_RWKV = ".attention.output", ".feed_forward.value"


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
    owner: nn.Module | None = None
    """For a `Stack`, its experts."""

    @property
    def key(self) -> str:
        """Of its weight, in the model's `state_dict`."""
        return self.path.partition(".")[2] + ("" if self.owner else ".weight")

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
        return self.loaded_format == self.format

    @property
    def loaded_format(self) -> str | None:
        is_loaded = isinstance(self.module, QuantizedLayer) and self.module.is_loaded
        return stored_format(self.module) if is_loaded else None

    def quantize(self, journal: Journal | None) -> None:
        if self.owner:
            experts.attach(self.owner, name := self.path.rpartition(".")[2], self.module)
            if journal:
                journal.on_undo(partial(experts.detach, self.owner, name))
        with on_execution_device(self.module):  # A CPU is slow, and may round otherwise.
            quantize_layer(self.module, FORMATS[self.format][type(self.module)], journal)
        if journal and not self.owner:
            journal.on_undo(partial(restore_widened, self.module, self.model, self.path))
        if self.group is not None:
            self.group.views()  # Joins the quantized weights, once the whole group has them.


def stored_format(layer: QuantizedLayer) -> str:
    return next(name for name, kinds in FORMATS.items() if type(layer) in kinds.values())


def rescaler_in(model: nn.Module) -> Any:
    """RWKV divides some weights in place, at its first call in eval mode."""
    found = (module for module in model.modules() if "layers_are_rescaled" in vars(module))
    return next((module for module in found if module.config.rescale_every), None)  # type: ignore[union-attr]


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
    owners = Counter(id(p) for module in modules.values() for p in module._parameters.values())
    blocks = (block for block in modules.values() if experts_in(block))
    routers = {
        part for block in blocks for each in routers_beside(block) for part in each.modules()
    }
    offloaded = has_offloaded_layers(model)
    is_rwkv = rescaler_in(model) is not None

    def unsupported_reason(path: str, layer: Any, format: str, owner: Any) -> str | None:
        if ".lora_" in path:
            return "in adapters"
        if offloaded:
            return "offloaded"
        if isinstance(layer, QuantizedLayer):
            is_done = layer.is_loaded and type(layer) in FORMATS[format].values()
            return None if is_done else "quantized already"
        if layer in routers:
            return "in routers"
        if is_rwkv and path.endswith(_RESCALED_BY_RWKV):
            return "rescaled by their model"
        if owner and Stack not in FORMATS[format]:
            return "stacks of experts, which take int8 or int4"
        if owner and ".base_layer" in path:
            return "stacks of experts under a LoRA"
        if owner and not has_known_form(owner):
            return "stacks of experts of an unknown form"
        if type(layer) not in FORMATS[format] or type(layer.weight) is not nn.Parameter:
            return "of another kind"
        if has_foreign_forward(owner or layer):
            return "wrapped by a hook"
        if owners[id(layer.weight)] > 1:
            return "tied"
        if getattr(modules.get(path.removesuffix(".base_layer")), "merged", False):
            return "under a fused LoRA"
        if layer.weight.numel() == 0:
            return "empty"
        kind = FORMATS[format][type(layer)]
        return kind.why_not_for(*kind.orient(layer.weight).shape[-2:])

    for path, module, owner in _candidates(modules):
        group = next((o.group for o in overrides_of(module) if isinstance(o, _Joined)), None)
        device = torch.device("cpu") if offloaded else execution_device(owner or module)
        format = format_of(path)
        why_not = unsupported_reason(path, module, format, owner)
        path = path.removesuffix(".base_layer")
        yield Layer(path, module, model, format, device, group, why_not, owner)


def _candidates(modules: dict[str, Any]) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    for path, module in modules.items():
        if isinstance(module, nn.Linear | Conv1D):
            yield path, module, None
        elif is_experts(module):
            for name, stack in experts.stacks_of(module).items():
                yield f"{path}.{name}", stack, module
