"""The hooks of diffusers and accelerate, which offload, cast or cache by replacing `forward`."""

from torch import nn

from optpipe.runtime.override import has_foreign_forward
from optpipe.runtime.watch import is_offloaded


def is_wrapped(module: nn.Module) -> bool:
    """Whether its `forward` was replaced, or one of those hooks is on a layer inside it."""
    return has_foreign_forward(module) or any(map(_has_library_hook, module.modules()))


def _has_library_hook(module: nn.Module) -> bool:
    registry = vars(module).get("_diffusers_hook")
    return "_hf_hook" in vars(module) or bool(registry and registry.hooks)


def describe_hooks(model: nn.Module, name: str) -> str:
    """What every rule says when hooks make it skip a network. `strict` looks for these words."""
    if is_offloaded(model):
        return f"{name} is offloaded"
    return f"{name} {'is' if has_foreign_forward(model) else 'has layers'} wrapped by a hook"
