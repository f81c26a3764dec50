"""Recognizing each structure once. Weights, their type and device, and LoRAs are no part of it."""

import hashlib
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from optpipe.errors import first_line
from optpipe.families.decoder.replica import (
    Unrecognized,
    children_of,
    is_config,
    settings_of,
    width_of,
)

Part = TypeVar("Part")


def by_structure(recognize: Callable[[Any], Part]) -> Callable[[Any], Part]:
    """Also turns an error of the stock code into `Unrecognized`: it wanted more than a stub has."""
    known: dict[bytes, Part | str] = {}

    @wraps(recognize)
    def remembered(module: Any) -> Part:
        helpers = filter(callable, vars(sys.modules[type(module).__module__]).values())
        key = hashlib.sha256(repr((_structure(module), *map(id, helpers))).encode()).digest()
        if key not in known:
            try:
                with torch.no_grad():
                    known[key] = recognize(module)
            except Unrecognized as reason:
                known[key] = str(reason)
            except Exception as error:
                known[key] = f"its code cannot be checked ({first_line(error)})"
        if isinstance(found := known[key], str):
            raise Unrecognized(found)
        return found

    return remembered


def _structure(module: nn.Module) -> object:
    """All that a replica takes from it. A whole network inside it is always a stub."""
    if width := width_of(module):
        return width
    state = settings_of(module) | module._parameters | module._buffers
    return (
        type(module).__name__,
        id(type(module).forward),
        {name: _described(value) for name, value in state.items()},
        {n: hasattr(type(c), "base_model") or _structure(c) for n, c in children_of(module)},
    )


def _described(value: object) -> object:
    if value is None or isinstance(value, int | float | str | list | tuple | dict):
        return value
    if isinstance(value, Tensor):
        return value.shape
    if is_config(value):
        return vars(value)
    return getattr(value, "__func__", value) if callable(value) else type(value)
