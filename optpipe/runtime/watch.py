"""Noticing, on every call, what the user has done to a model since it was optimized."""

import operator
import threading
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_registry

from optpipe.runtime.override import has_foreign_forward

_KNOWN_PACKAGES = ("torch", "diffusers", "peft")
# The containers of every nn.Module that cannot affect an inference call.
_IRRELEVANT_CONTAINERS = frozenset(vars(nn.Module())) - {
    "_modules",
    "_parameters",
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
}


class Watch:
    """Tracks one model: its modules, their settings and hooks, and where its weights are stored.

    In-place changes to weights go unseen and need nothing: no code keeps values derived from them.
    """

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model = model
        self.name = name
        self.version = 0
        self.obstacle: str | None = None
        """Why the model's inner modules must really be called, if they must."""
        self._lock = threading.Lock()
        self._record()

    def refresh(self) -> "Watch":
        with self._lock:
            if not self._unchanged():
                self._record()
        return self

    def _unchanged(self) -> bool:
        # This runs on every call, over some 20,000 values, so the loops stay inside C.
        if not all(map(operator.is_, self._held_tensors(), self._tensors_seen)):
            return False
        try:
            if self._containers != self._copies:
                return False
        except (RuntimeError, ValueError):  # Something was replaced by an array.
            return False
        return (
            list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(operator.attrgetter("dtype"), self._tensors)) == self._dtypes
        )

    def _held_tensors(self) -> Iterator[Any]:
        """Tensors are compared by identity, since `==` would compare their elements."""
        return chain.from_iterable(self._views_with_tensors)

    def _record(self) -> None:
        self._containers: list[Any] = []
        for module in self.model.modules():
            self._containers.append(vars(module))
            self._containers += [
                value
                for name, value in vars(module).items()
                if isinstance(value, dict | list) and name not in _IRRELEVANT_CONTAINERS
            ]
        self._copies = [dict(c) if isinstance(c, dict) else list(c) for c in self._containers]
        views = [c.values() if isinstance(c, dict) else c for c in self._containers]
        self._views_with_tensors = [view for view in views if any(map(torch.is_tensor, view))]
        self._tensors_seen = list(self._held_tensors())
        self._tensors = [*self.model.parameters(), *self.model.buffers()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._dtypes = [tensor.dtype for tensor in self._tensors]
        self.devices = {tensor.device for tensor in self._tensors}
        self.obstacle = next(self._obstacles(), None)
        self.version += 1

    def _obstacles(self) -> Iterator[str]:
        for path, module in self.model.named_modules(prefix=self.name):
            processor = getattr(module, "processor", None)
            if module is not self.model and is_hooked(module):
                yield f"{path} has a hook"
            if module is not self.model and not is_from_known_package(module):
                yield f"{path} is a custom {type(module).__name__}"
            if processor is not None and not is_from_known_package(processor):
                yield f"{path} has the custom processor {type(processor).__name__}"
            if module.training and _differs_in_training(module):
                yield f"{self.name} is in training mode (call eval())"


def is_from_known_package(instance: object) -> bool:
    """Other code may count, log or branch in Python, which a graph would silently skip."""
    module = type(instance).__module__
    return module.partition(".")[0] in _KNOWN_PACKAGES or module.startswith("optpipe.models.")


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or has_foreign_forward(module)


def is_offloaded(model: nn.Module) -> bool:
    """Whether accelerate or diffusers moves this model's weights around its calls."""
    registry = vars(model).get("_diffusers_hook")
    hook_names = registry.hooks if registry is not None else ()
    return "_hf_hook" in vars(model) or any("offload" in name for name in hook_names)


def _differs_in_training(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return isinstance(module, nn.modules.batchnorm._BatchNorm) or bool(
        getattr(module, "dropout_prob", 0)
    )


def ambient_obstacle() -> str | None:
    """Why the caller's context rules out every fast path, if it does."""
    if torch.is_grad_enabled():
        return "gradients are enabled (call it under torch.no_grad())"
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return "autocast is on (cast the model instead)"
    if module_registry._global_forward_hooks or module_registry._global_forward_pre_hooks:
        return "a global module hook is registered"
    return None
