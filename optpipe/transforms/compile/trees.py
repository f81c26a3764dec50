"""Splitting arguments and results into their tensors and a layout that JSON can hold."""

import dataclasses
import json
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from optpipe.transforms.compile import NotStatic

Layout = Any
"""Nested sequences of text, each starting with its kind."""

Joiner = Callable[[Iterator[Tensor]], Any]

MAX_DEPTH = 32
_as_json = lru_cache(1024, typed=True)(json.dumps)  # Not for floats, where 0.0 == -0.0.
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
CACHE_MODULE = "transformers.cache_utils"
_TOKEN_OFFSETS = "_encodings"
"""Of a BatchEncoding, and new for each text. A model that reads them fails to trace."""


class Splitter:
    """With `results`, it also takes objects that a callee could change in an argument.

    With `mappings`, it takes those that are no dict, such as a tokenizer's output.
    """

    def __init__(self, results: bool = False, mappings: bool = False) -> None:
        self.results, self.mappings = results, mappings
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
        if value is None or kind in (str, bool, int, float):  # As text, because 1 == 1.0 == True.
            return "value", json.dumps(value) if kind is float else _as_json(value)
        if kind in _SEQUENCES.values():
            return kind.__name__, self._parts(value, depth)
        if kind in _MAPPINGS.values():
            return kind.__name__, self._pairs(value, depth)
        if kind in (torch.dtype, torch.device):
            return kind.__name__, str(value).removeprefix("torch.")
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return "named", self._name(kind), self._parts(value, depth)
        if self.results and isinstance(value, type) and value.__module__ == CACHE_MODULE:
            return "class", self._name(value)
        if self.results and _is_record(kind) and hasattr(value, "__dict__"):
            items = value if isinstance(value, dict) else {}  # Outputs mirror them as attributes.
            rest = {k: v for k, v in vars(value).items() if k not in items or items[k] is not v}
            return "record", self._name(kind), self._pairs(items, depth), self._pairs(rest, depth)
        if self.mappings and _is_mapping_object(value):
            state = {k: v for k, v in vars(value).items() if k != _TOKEN_OFFSETS}
            return "record", self._name(kind), (), self._pairs(state, depth)
        raise self._refusal(kind.__name__)

    def _parts(self, items: Any, depth: int) -> Layout:
        return tuple([self.split(item, depth + 1) for item in items])

    def _pairs(self, mapping: Any, depth: int) -> Layout:
        depth += 1
        return tuple([(self.split(k, depth), self.split(v, depth)) for k, v in mapping.items()])

    def _name(self, kind: type) -> str:
        name = f"{kind.__module__}:{kind.__qualname__}"
        self.classes[name] = kind
        return name

    def _refusal(self, what: str) -> NotStatic:
        return NotStatic(f"{'returns' if self.results else 'was given'} a {what}")


def split_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], mappings: bool = False
) -> tuple[Layout, dict[str, type], list[Tensor]]:
    """The layout of `(args, kwargs)`, the classes that it names, and its tensors."""
    values = [*args, *kwargs.values()]
    if all(map(is_plain, values)):
        return _layout_of_tensors(len(args), *kwargs), {}, values
    arguments = Splitter(mappings=mappings)
    return arguments.split((args, kwargs)), arguments.classes, arguments.tensors


@lru_cache(256)
def _layout_of_tensors(count: int, *names: str) -> Layout:
    tensor = torch.empty(0)
    return Splitter(results=True).split(((tensor,) * count, dict.fromkeys(names, tensor)))


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor that holds its own values."""
    if type(value) not in _PLAIN_TYPES or value.layout is not torch.strided:
        return False
    lazy = value.is_conj() or value.is_neg()
    return not (lazy or value.is_nested or value.is_meta or value.is_quantized)


def _is_record(kind: type) -> bool:
    """Whether an instance is no more than its attributes and items."""
    return kind.__module__ == CACHE_MODULE or dataclasses.is_dataclass(kind)


def _is_mapping_object(value: Any) -> bool:
    """Whether it keeps its items in its attributes."""
    return isinstance(value, Mapping) and not isinstance(value, dict) and hasattr(value, "__dict__")


def joiner(layout: Layout, classes: dict[str, type]) -> Joiner:
    """The function from its tensors to the value that `Splitter.split` took apart."""

    def constant(value: Any) -> Joiner:
        return lambda _: value

    def each(parts: Layout) -> Joiner:
        joiners = [joiner(part, classes) for part in parts]
        return lambda tensors: [join(tensors) for join in joiners]

    def pairs(parts: Layout) -> Joiner:
        joiners = [(joiner(key, classes), joiner(item, classes)) for key, item in parts]
        return lambda tensors: [(key(tensors), item(tensors)) for key, item in joiners]

    match layout:
        case ["tensor"]:
            return next
        case ["value", text]:
            return constant(json.loads(text))
        case ["dtype", name]:
            return constant(getattr(torch, name))
        case ["device", name]:
            return constant(torch.device(name))
        case ["class", name]:
            return constant(classes[name])
        case ["named", name, parts]:
            fields = each(parts)
            return lambda tensors: tuple.__new__(classes[name], fields(tensors))
        case ["record", name, items, attributes]:
            return partial(_record, classes[name], pairs(items), pairs(attributes))
    kind, parts = layout
    make = _MAPPINGS.get(kind) or _SEQUENCES[kind]
    contents = pairs(parts) if kind in _MAPPINGS else each(parts)
    return lambda tensors: make(contents(tensors))


def _record(kind: Any, items: Joiner, attributes: Joiner, tensors: Iterator[Tensor]) -> Any:
    record = kind.__new__(kind)
    for key, item in items(tensors):
        record[key] = item
    vars(record).update(attributes(tensors))
    return record


def find_class(name: str) -> type | None:
    """A class that `Splitter` named, if its module is loaded. Nothing is imported for it."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None
