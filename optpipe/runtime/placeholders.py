"""Placeholders for a quantized weight, which refuse what would otherwise go wrong silently."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from optpipe.errors import InputError
from optpipe.runtime.compat import (
    DisableTorchFunctionSubclass,
    is_alias_of,
    tree_leaves,
    tree_map_only,
)

NO_WRITES = (
    "A quantized weight cannot be changed in place, so a LoRA cannot be fused into it. Leave the "
    "LoRA unfused, use load_state_dict, or make the change before optimize()."
)
FREED = (
    "keep_originals=False freed the quantized layers' original weights, or they were never loaded, "
    "so they cannot be read or saved. Use optpipe.export(), or keep the originals."
)
_METADATA = {"shape", "size", "ndim", "dim", "numel", "dtype", "device"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
_WRITERS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_"}


class Absent(Tensor):
    """Has a shape and a dtype, and refuses everything that needs its values."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name == "to":  # Offloading moves a whole state_dict to the host.
            return args[0]
        if name not in _METADATA:
            raise InputError(FREED)
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Absent({tuple(self.shape)}, {self.dtype})"


class Guarded(Tensor):
    """A write to it, its views or its `.data` is followed by `after_write`, or else is refused.

    Copies, and results computed from it, are plain tensors.
    """

    after_write: Callable[[], None] | None = None

    @classmethod
    def of(cls, tensor: Tensor, after_write: Callable[[], None] | None) -> "Guarded":
        guarded: Any = tensor.as_subclass(Guarded if cls is EmptyWeight else cls)
        guarded.after_write = after_write
        return guarded

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        sources = _guarded_in((args, kwargs))
        written = _guarded_in(_written_by(func, args, kwargs))
        if not all(tensor.after_write for tensor in written):
            raise InputError(NO_WRITES)

        def guard_if_view(tensor: Tensor) -> Tensor:
            for source in sources:
                if type(tensor) is Tensor and is_alias_of(tensor, source):
                    return source.of(tensor, source.after_write)
            return tensor

        with DisableTorchFunctionSubclass():
            if func == Tensor.data.__set__ and _rebinds_a_weight(*args):  # type: ignore[attr-defined]
                raise InputError(NO_WRITES)
            result = func(*args, **kwargs)
            for tensor in written:
                tensor.after_write()
            if isinstance(result, np.ndarray):
                result.flags.writeable = result.flags.owndata
            return tree_map_only(Tensor, guard_if_view, result)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """So that a saved state_dict opens without optpipe."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def _become_parameter(self, _: bool) -> None:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = self.data.clone()

    _is_param = property(lambda _: False, _become_parameter)
    """`nn.Parameter(tensor)` sets this. The result is another layer's own, and free to change."""


class Dequantized(Guarded):
    """What `layer.weight` gives."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        result = super().to(*args, **kwargs)
        is_move = result.device != self.device and len(args) == 1 and "copy" not in kwargs
        return result.as_subclass(_Moved) if is_move else result


class _Moved(Guarded):
    """A layer's weight on its way to another device. It is guarded, so it is still the same."""


class EmptyWeight(Guarded, nn.Parameter):
    """A quantized layer's entry in `parameters()`: a loop that writes to them all must not pass
    it over. It has no elements, so offloading may move it at no cost."""

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> "EmptyWeight":
        """accelerate sets a weight by calling its class, and moves one in the same way."""
        if isinstance(data, _Moved):
            data = data.new_empty(0, 0)
        if data.numel():
            raise InputError(NO_WRITES)
        return Tensor._make_subclass(cls, data, requires_grad)

    def __deepcopy__(self, memo: Any) -> Any:
        return EmptyWeight(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return EmptyWeight, (self.detach().clone(), self.requires_grad)


def _guarded_in(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Guarded)]


def _written_by(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The argument whose values a call changes, by PyTorch's naming conventions."""
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    if in_place or name in _WRITERS or kwargs.get("inplace"):
        return (*args, *kwargs.values())[0]
    return kwargs.get("out")


def _rebinds_a_weight(tensor: Tensor, data: Tensor) -> bool:
    """Offloading sets every parameter's `.data`, which loses nothing if no values come with it."""
    return isinstance(tensor, Guarded) and bool(tensor.numel() or data.untyped_storage().nbytes())
