"""Replacing the `forward` of one module instance."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from optpipe.runtime.journal import Journal

if TYPE_CHECKING:
    from torch import nn


class Override:
    """Stands in for a module's `forward`. `inner` is what it replaced, so overrides stack."""

    equivalent = False
    """Set this if `forward` computes what `inner` does and has no other effect. A fused forward may
    then bypass it and a graph record it; otherwise it is really called, as a hook would be."""
    tier: str | None = None
    """What it makes of its network, for the report."""
    stays_outermost = False
    """Whether later overrides go inside this one."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inner = module.forward
        self.active = False
        self._of_class = type(module).forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def follow_class(self) -> None:
        """A patch of the class's `forward` reaches a stock module, and so must reach `inner`."""
        earlier, self._of_class = self._of_class, type(self.module).forward
        if getattr(self.inner, "__func__", None) is earlier:
            self.inner = MethodType(self._of_class, self.module)

    def install(self, journal: Journal) -> None:
        outer = None
        while isinstance(self.inner, Override) and self.inner.stays_outermost:
            outer, self.inner = self.inner, self.inner.inner
        if outer is not None:
            journal.set(outer, "inner", self)
        else:
            journal.set(self.module, "forward", self)
        # A hook added later may wrap this object and outlive the undo; it then passes through.
        journal.set(self, "active", True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(self.module).forward is not self._of_class:
            self.follow_class()
        if self.active:
            return self.forward(*args, **kwargs)
        return self.inner(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Pipelines choose which arguments to pass by inspecting `forward`."""
        return inspect.signature(self.inner)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of an optimized module is stock."""
        return copy.deepcopy(self.inner, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        """So is a pickle, which opens without optpipe."""
        return operator.getitem, ([self.inner], 0)


@runtime_checkable
class Conditional(Protocol):
    """An override, such as a fused forward, that runs only while the model is as it expects."""

    def unsupported_reason(self) -> str | None: ...


OverrideType = TypeVar("OverrideType", bound=Override)


def overrides_of(module: nn.Module) -> Iterator[Override]:
    """The active overrides of a module's `forward`, the outermost first."""
    forward = vars(module).get("forward")
    while isinstance(forward, Override):
        if forward.active:
            yield forward
        forward = forward.inner


def overrides_inside(model: nn.Module) -> Iterator[Override]:
    return (override for module in model.modules() for override in overrides_of(module))


def find_override(module: nn.Module, kind: type[OverrideType]) -> OverrideType | None:
    return next((found for found in overrides_of(module) if isinstance(found, kind)), None)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else, such as an offloading hook, has replaced `forward`."""
    forward = module.forward
    while isinstance(forward, Override) and (forward.equivalent or not forward.active):
        forward = forward.inner
    return getattr(forward, "__func__", None) is not type(module).forward


def stock_twin(module: nn.Module, **changes: Any) -> nn.Module:
    """It shares the module's attributes, but for `changes`, and runs its class's forward."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    vars(twin).pop("forward", None)
    return twin
