"""The hooks of diffusers and accelerate, which offload, cast or cache by replacing `forward`."""

from collections.abc import Iterator

from torch import nn

from optpipe.runtime.override import Override, has_foreign_forward
from optpipe.runtime.watch import is_offloaded


def has_offloaded_layers(model: nn.Module) -> bool:
    """Offloading by leaves puts no hook on the model itself."""
    return any(map(is_offloaded, model.modules()))


def is_wrapped(module: nn.Module) -> bool:
    """Whether its `forward` was replaced, or one of those hooks is on a layer inside it."""
    return has_foreign_forward(module) or any(map(_has_library_hook, module.modules()))


def _has_library_hook(module: nn.Module) -> bool:
    registry = vars(module).get("_diffusers_hook")
    return "_hf_hook" in vars(module) or bool(registry and registry.hooks)


def holders_of_forward(module: nn.Module) -> Iterator[object]:
    """The module, and each hook or override that keeps an earlier `forward` of it."""
    registry = vars(module).get("_diffusers_hook")
    holders = [module, *(registry._fn_refs if registry else ())]
    for holder in holders:
        yield holder
        holders += (value for value in vars(holder).values() if isinstance(value, Override))
