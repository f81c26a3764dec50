"""Tensors that stand in for a replaced weight, and refuse what would go wrong without a word."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from optpipe.errors import InputError

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_METADATA = {"shape", "size", "ndim", "dim", "numel", "dtype", "device"}
_WRITERS = {"__set__", "__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)}


class _StandIn(Tensor):
    refusal: str

    @classmethod
    def of(cls, tensor: Tensor, refusal: str) -> Tensor:
        stand_in = tensor.as_subclass(cls)
        stand_in.refusal = refusal
        return stand_in


class Absent(_StandIn):
    """Has a shape and a dtype, and refuses everything that needs its values."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name not in _METADATA:
            leaves = tree_leaves((args, kwargs))
            raise InputError(next(leaf.refusal for leaf in leaves if isinstance(leaf, Absent)))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Absent({tuple(self.shape)}, {self.dtype})"


class ReadOnly(_StandIn):
    """Refuses changes, as do its views and `.data`. What is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        leaves = tree_leaves((args, kwargs))
        in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        written = leaves[0] if in_place else kwargs.get("out")
        if isinstance(written, ReadOnly):
            raise InputError(written.refusal)

        source = next(leaf for leaf in leaves if isinstance(leaf, ReadOnly))

        def guard_if_view(result: Tensor) -> Tensor:
            is_view = result.untyped_storage() is source.untyped_storage()
            return cls.of(result, source.refusal) if is_view else result

        with torch._C.DisableTorchFunctionSubclass():
            return tree_map_only(Tensor, guard_if_view, func(*args, **kwargs))
