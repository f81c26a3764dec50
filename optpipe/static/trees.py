"""Splitting arguments and results into their tensors and a layout that JSON can hold."""

import dataclasses
import json
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from optpipe.static import NotStatic

Layout = Any
"""Nested sequences of text, each starting with its kind."""

MAX_DEPTH = 32
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}
_CACHE_MODULE = "transformers.cache_utils"


class Splitter:
    """With `results`, it also takes objects that a callee could change in an argument."""

    def __init__(self, results: bool = False) -> None:
        self.results = results
        self.tensors: list[Tensor] = []
        self.classes: dict[str, type] = {}

    def split(self, value: Any, depth: int = 0) -> Layout:
        kind = type(value)
        if depth > MAX_DEPTH:
            raise self._refusal(f"value nested more than {MAX_DEPTH} deep")
        if isinstance(value, Tensor):
            if not self.results and not is_plain(value):
                raise self._refusal(f"tensor that is not a plain, dense one ({kind.__name__})")
            self.tensors.append(value)
            return ("tensor",)
        if value is None or kind in (bool, int, float, str):
            return "value", json.dumps(value)  # As text, because 1 == 1.0 == True.
        if kind in (torch.dtype, torch.device):
            return kind.__name__, str(value).removeprefix("torch.")
        if kind in _SEQUENCES.values():
            return kind.__name__, tuple(self.split(item, depth + 1) for item in value)
        if kind in _MAPPINGS.values():
            return kind.__name__, self._pairs(value, depth)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return "named", self._name(kind), tuple(self.split(item, depth + 1) for item in value)
        if self.results and isinstance(value, type) and value.__module__ == _CACHE_MODULE:
            return "class", self._name(value)
        if self.results and _is_record(kind) and hasattr(value, "__dict__"):
            items = value if isinstance(value, dict) else {}  # Outputs mirror them as attributes.
            rest = {k: v for k, v in vars(value).items() if k not in items or items[k] is not v}
            return "record", self._name(kind), self._pairs(items, depth), self._pairs(rest, depth)
        raise self._refusal(kind.__name__)

    def _pairs(self, mapping: Any, depth: int) -> Layout:
        return tuple(
            (self.split(key, depth + 1), self.split(item, depth + 1))
            for key, item in mapping.items()
        )

    def _name(self, kind: type) -> str:
        name = f"{kind.__module__}:{kind.__qualname__}"
        self.classes[name] = kind
        return name

    def _refusal(self, what: str) -> NotStatic:
        return NotStatic(f"{'returns' if self.results else 'was given'} a {what}")


def is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    lazy = tensor.is_conj() or tensor.is_neg()
    return plain and not (lazy or tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _is_record(kind: type) -> bool:
    """Whether an instance is no more than its attributes and items."""
    return kind.__module__ == _CACHE_MODULE or dataclasses.is_dataclass(kind)


def join(layout: Layout, tensors: Iterator[Tensor], classes: dict[str, type]) -> Any:
    """The value that `Splitter.split` took apart."""

    def pairs(parts: Layout) -> list[tuple[Any, Any]]:
        return [(join(key, tensors, classes), join(item, tensors, classes)) for key, item in parts]

    match layout:
        case ["tensor"]:
            return next(tensors)
        case ["value", text]:
            return json.loads(text)
        case ["dtype", name]:
            return getattr(torch, name)
        case ["device", name]:
            return torch.device(name)
        case ["class", name]:
            return classes[name]
        case ["named", name, parts]:
            return tuple.__new__(classes[name], [join(part, tensors, classes) for part in parts])
        case ["record", name, items, attributes]:
            record: Any = classes[name].__new__(classes[name])  # type: ignore[call-overload]
            for key, item in pairs(items):
                record[key] = item
            vars(record).update(pairs(attributes))
            return record
        case [kind, parts] if kind in _MAPPINGS:
            return _MAPPINGS[kind](pairs(parts))
    kind, parts = layout
    return _SEQUENCES[kind]([join(part, tensors, classes) for part in parts])


def find_class(name: str) -> type | None:
    """A class that `Splitter` named, if its module is loaded. Nothing is imported for it."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None
