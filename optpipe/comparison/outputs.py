"""Whatever a call returns, as arrays and texts by their paths."""

import dataclasses
import io
import os
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Cache

from optpipe.errors import InputError

MAX_DEPTH = 32
_SMALLEST_PICTURE = 16
Leaf = np.ndarray | str | bytes


@dataclasses.dataclass(frozen=True)
class Opaque:
    """A part of the result that cannot be compared."""

    description: str


def leaves_of(result: Any) -> dict[str, Leaf | Opaque]:
    """They are copies, since the next call may write to the same memory."""
    return dict(_flattened("result", _plain(result, 0)))


def _flattened(path: str, tree: Any) -> Iterator[tuple[str, Leaf | Opaque]]:
    if isinstance(tree, dict):
        for step, branch in tree.items():
            yield from _flattened(path + step, branch)
    else:
        yield path, tree


def _plain(value: Any, depth: int) -> Any:
    """A leaf, or a dict of the same by the steps of a path."""
    if depth > MAX_DEPTH:
        raise InputError(
            f"The call's result nests more than {MAX_DEPTH} deep, or contains itself. "
            "Return only the outputs to compare."
        )
    if value is None or isinstance(value, Cache):  # Its layout is a rule's to choose.
        return {}
    if isinstance(value, str | os.PathLike) and os.path.isfile(value):  # noqa: PTH113
        return Opaque("a file's name")
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, io.BytesIO | io.StringIO):
        return value.getvalue()
    if isinstance(value, SimpleNamespace):
        return _plain(vars(value), depth)
    if isinstance(value, deque | MappingView):
        return _plain(list(value), depth)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {_step(key): _plain(item, depth + 1) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return _plain({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, depth)
    if isinstance(value, list | tuple):
        return _sequence(value, depth)
    if isinstance(value, Image.Image):
        pixels = value.convert("RGBA") if value.mode == "P" else value
        return np.atleast_3d(np.array(pixels))
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return _plain(value.unbind(), depth)
        tensor = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
        value = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        value = value.numpy()
    if isinstance(value, int) and not _fits_64_bits(value):
        return hex(value)
    if isinstance(value, Number) or hasattr(value, "__array__"):
        return _array(np.array(value), depth)
    return Opaque(f"of type {type(value).__name__}")


def _fits_64_bits(number: int) -> bool:
    return -(2**63) <= number < 2**63


def _step(key: object) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def _sequence(items: list[Any] | tuple[Any, ...], depth: int) -> Any:
    """A list of like arrays is a batch, or a video. A tuple's parts are different things."""
    kinds = {type(item) for item in items} if isinstance(items, list) else None
    if kinds == {float} or (kinds == {int} and all(map(_fits_64_bits, items))):
        return np.array(items)
    parts = [_plain(item, depth + 1) for item in items]
    forms = {(part.shape, part.dtype) if isinstance(part, np.ndarray) else None for part in parts}
    if isinstance(items, list) and len(forms) == 1 and None not in forms:
        return np.stack(parts)
    return {f"[{index}]": part for index, part in enumerate(parts)}


def _array(array: np.ndarray, depth: int) -> Any:
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype == np.uint8 and array.ndim == 2 and min(array.shape) >= _SMALLEST_PICTURE:
        return array[..., None]  # A grey picture, as PIL's are.
    if array.dtype.kind in "biuf":
        return array
    if not array.ndim:
        return Opaque(f"of type {type(array.item()).__name__}")
    return _plain(array.tolist(), depth)


def is_empty(leaf: Leaf | Opaque) -> bool:
    return leaf.size == 0 if isinstance(leaf, np.ndarray) else not leaf
