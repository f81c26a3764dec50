"""Everything about a model, except its tensors' values, that decides what it computes."""

import dis
import enum
import functools
import hashlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from optpipe.static import NotStatic
from optpipe.static.store import digest

MAX_DEPTH = 100
OWNED_FUNCTIONS = "_optpipe_functions"
"""The attribute in which an object keeps the graphs of its decorated methods."""
# Their code is known by its file, and not followed further.
_LIBRARIES = {"torch", "diffusers", "transformers", "peft", "accelerate", "numpy", "optpipe"}
_LIBRARIES |= {"huggingface_hub", "triton", *sys.stdlib_module_names}
# Where a model came from and how it was loaded, in which a fine-tune differs from its base.
_PROVENANCE = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_PROVENANCE |= {"_diffusers_version", "_use_default_values", "_class_name", "architectures"}
_PROVENANCE |= {"generation_config", "label2id", "_is_hf_initialized", "_weight_conversions"}
_MODULE_MACHINERY = set(vars(nn.Module())) - {"training", "_modules", "_parameters", "_buffers"}
_MODULE_MACHINERY |= {"forward", "_optpipe_claim", OWNED_FUNCTIONS}
_ABSENT = object()


class Architecture:
    """Digests of a model's structure and settings, and of its code.

    It also remembers what it read beyond a `Watch`'s reach: configs, processors and globals.
    """

    def __init__(self, model: nn.Module) -> None:
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._code: dict[int, Any] = {}
        self._views: list[Any] = []
        self._lookups: list[tuple[Callable[[], Any], Any]] = []
        self.structure = digest(self._describe(model, 0))
        self.code = digest(list(self._code.values()))
        self._sizes = list(map(len, self._views))
        self._contents = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        return (
            list(map(len, self._views)) == self._sizes
            and all(map(operator.is_, chain.from_iterable(self._views), self._contents))
            and all(look_up() is value for look_up, value in self._lookups)
        )

    def _describe(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise NotStatic(f"has attributes nested more than {MAX_DEPTH} deep")
        depth += 1
        if value is None or isinstance(value, str | bytes | int | float | enum.Enum | np.generic):
            return repr(value)
        if isinstance(value, Tensor):
            return "tensor", tuple(value.shape)
        if isinstance(value, np.ndarray):
            return value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, type | FunctionType):
            self._note_code(value, depth)
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, MethodType):
            return self._describe((value.__func__, value.__self__), depth)
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, value.keywords), depth)
        if isinstance(value, set | frozenset):
            return sorted(str(self._describe(item, depth)) for item in value)
        if isinstance(value, list | tuple):
            if isinstance(value, list):
                self._views.append(value)
            return [self._describe(item, depth) for item in value]
        if isinstance(value, dict):
            self._views.append(value.values())
            return self._describe_items(value, depth)
        return self._describe_object(value, depth)

    def _describe_items(self, items: Mapping[Any, Any], depth: int) -> Any:
        return [
            (
                self._describe(name, depth),
                len(item or ()) if name == "id2label" else self._describe(item, depth),
            )
            for name, item in items.items()
            if name not in _PROVENANCE
        ]

    def _describe_object(self, value: Any, depth: int) -> Any:
        kind = self._describe(type(value), depth)
        is_standard = _package(type(value)) in sys.stdlib_module_names
        if hasattr(type(value), "cache_info"):  # functools.cache
            return self._describe(value.__wrapped__, depth)
        slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
        has_state = hasattr(value, "__dict__") or slots
        if not has_state or (is_standard and not isinstance(value, SimpleNamespace)):
            return kind, repr(value).partition(" at 0x")[0]
        if id(value) in self._numbers:
            return "same as", self._numbers[id(value)][0]
        self._numbers[id(value)] = len(self._numbers), value
        attributes = getattr(value, "__dict__", {})
        self._views.append(attributes.values())
        ignored = _MODULE_MACHINERY if isinstance(value, nn.Module) else {OWNED_FUNCTIONS}
        kept = {name: attributes[name] for name in sorted(attributes) if name not in ignored}
        for name in slots:
            if not name.startswith("__"):
                kept[name] = self._look_up(functools.partial(getattr, value, name, None))
        return kind, self._describe_items(kept, depth)

    def _note_code(self, subject: Any, depth: int) -> None:
        if id(subject) in self._code:
            return
        self._code[id(subject)] = None  # Code may refer to itself.
        is_class = isinstance(subject, type)
        self._code[id(subject)] = (self._class if is_class else self._function)(subject, depth)

    def _class(self, kind: type, depth: int) -> Any:
        bases = self._describe(kind.__bases__, depth)
        members = {
            name: getattr(member, "fget", None) or getattr(member, "__func__", member)
            for name, member in vars(kind).items()
            if name in ("__call__", "__getattr__") or not name.startswith(("__", "_abc_"))
        }
        if _package(kind) not in _LIBRARIES:
            for name in members:
                self._look_up(functools.partial(vars(kind).get, name))
            return bases, self._describe_items(members, depth)
        patches = {
            name: member
            for name, member in members.items()
            if isinstance(member, FunctionType) and _home(member) not in _LIBRARIES
        }
        if "forward" in members:
            self._look_up(functools.partial(vars(kind).get, "forward"))
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return bases, file_digest(file), self._describe_items(patches, depth)

    def _function(self, function: FunctionType, depth: int) -> Any:
        if _home(function) in _LIBRARIES:
            wrapped = self._describe(getattr(function, "__wrapped__", None), depth)
            return file_digest(function.__code__.co_filename), wrapped
        codes = list(_nested_code(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        read = self._read_names(function.__globals__, global_names(function), names, set())
        read += [self._look_up(functools.partial(_in_cell, c)) for c in function.__closure__ or ()]
        constants = [[c for c in code.co_consts if not inspect.iscode(c)] for code in codes]
        instructions = [(code.co_code, code.co_names, code.co_varnames) for code in codes]
        defaults = function.__defaults__, function.__kwdefaults__
        return self._describe((instructions, constants, defaults, read), depth)

    def _read_names(
        self, scope: dict[str, Any], names: list[str], attributes: list[str], seen: set[str]
    ) -> list[Any]:
        """The globals that code reads, and what it may read from the user's modules."""
        read = []
        for name in names:
            if name in scope and not name.startswith("__"):
                value = self._look_up(functools.partial(scope.get, name, _ABSENT))
                read.append((name, value))
                is_module = isinstance(value, ModuleType) and value.__name__ not in seen
                if is_module and value.__name__.partition(".")[0] not in _LIBRARIES:
                    read += self._read_names(
                        vars(value), attributes, attributes, seen | {value.__name__}
                    )
        return read

    def _look_up(self, look_up: Callable[[], Any]) -> Any:
        self._lookups.append((look_up, value := look_up()))
        return value


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _home(function: FunctionType) -> str:
    """The package that holds the code. `functools.wraps` makes `__module__` name another."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _in_cell(cell: Any) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return None


def global_names(function: Any) -> list[str]:
    steps = chain.from_iterable(map(dis.get_instructions, _nested_code(function.__code__)))
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


@functools.cache
def file_digest(file: str | Path | None) -> str | None:
    with suppress(OSError):
        return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else None
    return None
