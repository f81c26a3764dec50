"""Everything about a model, except its tensors' values, that decides what it computes."""

import dis
import enum
import hashlib
import inspect
import operator
import os
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from optpipe.runtime.snapshot import Snapshot
from optpipe.transforms.compile import NotStatic
from optpipe.transforms.compile.store import digest
from optpipe.transforms.quantize.layers import StockWeight

MAX_DEPTH = 100
OWNED_FUNCTIONS = "_optpipe_functions"
"""The attribute in which an object keeps the graphs of its decorated methods."""
# Their code is known by its file, and not followed further.
_LIBRARIES = {"torch", "diffusers", "transformers", "peft", "accelerate", "numpy", "optpipe"}
_LIBRARIES |= {"huggingface_hub", "sentence_transformers", "triton", *sys.stdlib_module_names}
# Where a model came from and how it was loaded, in which a fine-tune differs from its base.
_PROVENANCE = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_PROVENANCE |= {"_diffusers_version", "_use_default_values", "_class_name", "architectures"}
_PROVENANCE |= {"generation_config", "label2id", "_is_hf_initialized", "_weight_conversions"}
_MODULE_MACHINERY = set(vars(nn.Module())) - {"training", "_modules", "_parameters", "_buffers"}
_MODULE_MACHINERY |= {"forward", "_optpipe_claim", "_optpipe_changes", "_optpipe_bound"}
_MODULE_MACHINERY |= {OWNED_FUNCTIONS, "_diffusers_hook"}
_NOT_RUN_IN_A_CALL = {"__init__", "__post_init__", "__repr__", "__annotate_func__"}
_ABSENT = object()


class TooDeep(NotStatic):
    """Finding this out can take seconds, so it is not to be repeated on every call."""


class Architecture:
    """Digests of a model's structure and settings, and of its code.

    Its snapshot holds what it read beyond a `Watch`'s reach: configs, processors and globals.
    """

    def __init__(
        self,
        model: nn.Module,
        hidden: Collection[tuple[nn.Module, str]] = (),
        aliases: Mapping[str, str] | None = None,
        left_out: Collection[tuple[int, str]] = (),
    ) -> None:
        """The digests leave out the `hidden` attributes, and have `aliases` in place of names."""
        self._hidden, self._left_out = hidden, left_out
        self._aliases = aliases or {}
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._code: dict[int, Any] = {}
        self.snapshot = Snapshot()
        self.global_names: set[str] = set()
        """Those in the user's code, with the builtins."""
        self.structure = digest(self._describe(model, 0))
        self.code = digest(list(self._code.values()))

    def _describe(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise TooDeep(f"has attributes nested more than {MAX_DEPTH} deep")
        depth += 1
        if type(value) is str:
            return repr(self._aliases.get(value, value))
        if value is None or isinstance(value, str | bytes | int | float | enum.Enum | np.generic):
            return repr(value)
        if isinstance(value, Tensor):
            return "tensor", tuple(value.shape)
        if isinstance(value, np.ndarray):
            copy = value.copy()
            data = self.snapshot.follow(
                value.tobytes, lambda _: np.copyto(value, copy), operator.eq
            )
            return value.shape, str(value.dtype), hashlib.sha256(data).hexdigest()
        if isinstance(value, type | FunctionType):
            self._note_code(value, depth)
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, MethodType):
            return self._describe((value.__func__, value.__self__), depth)
        if isinstance(value, partial):
            return self._describe((value.func, value.args, value.keywords), depth)
        if isinstance(value, set | frozenset | list | tuple | dict):
            return self._describe_container(value, depth)
        return self._describe_object(value, depth)

    def _describe_container(self, value: Any, depth: int) -> Any:
        if isinstance(value, set | list | dict):
            self.snapshot.keep(value)
        if isinstance(value, dict):
            items = self._describe_items(value, depth)
        else:
            items = [self._describe(item, depth) for item in value]
        if isinstance(value, set | frozenset):
            items = sorted(map(str, items))
        if _package(type(value)) in _LIBRARIES:
            return items
        return items, self._describe_object(value, depth)  # A subclass has code of its own.

    def _describe_items(self, items: Mapping[Any, Any], depth: int) -> Any:
        return [
            (
                self._describe(name, depth),
                len(item or ()) if name == "id2label" else self._describe(item, depth),
            )
            for name, item in items.items()
            if name not in _PROVENANCE and (id(items), name) not in self._left_out
        ]

    def _describe_object(self, value: Any, depth: int) -> Any:
        kind = self._describe(type(value), depth)
        is_standard = _package(type(value)) in sys.stdlib_module_names
        if hasattr(type(value), "cache_info"):  # functools.cache
            return self._describe(value.__wrapped__, depth)
        slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
        has_state = hasattr(value, "__dict__") or slots
        if not has_state or (is_standard and not isinstance(value, SimpleNamespace | Namespace)):
            return kind, repr(value).partition(" at 0x")[0]
        if id(value) in self._numbers:
            return "same as", self._numbers[id(value)][0]
        self._numbers[id(value)] = len(self._numbers), value
        attributes = getattr(value, "__dict__", {})
        self.snapshot.keep(attributes)
        ignored = _MODULE_MACHINERY if isinstance(value, nn.Module) else {OWNED_FUNCTIONS}
        if isinstance(value, StockWeight):  # The rest is about its values, and so each block's own.
            ignored = attributes.keys() - {"shape", "dtype"}
        kept = {name: attributes[name] for name in sorted(attributes) if name not in ignored}
        kept |= {name: "hidden" for owner, name in self._hidden if owner is value}
        for name in slots:
            if not name.startswith("__"):
                kept[name] = self._attribute(value, name)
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
            if not name.startswith(("__", "_abc_"))
            or (isinstance(member, FunctionType) and name not in _NOT_RUN_IN_A_CALL)
        }
        if _package(kind) not in _LIBRARIES:
            for name in members:
                self._member(kind, name)
            return bases, self._describe_items(members, depth)
        patches = {
            name: member
            for name, member in members.items()
            if isinstance(member, FunctionType) and _home(member) not in _LIBRARIES
        }
        if "forward" in members:
            self._member(kind, "forward")
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return bases, file_digest(file), self._describe_items(patches, depth)

    def _function(self, function: FunctionType, depth: int) -> Any:
        if _home(function) in _LIBRARIES:
            wrapped = self._describe(getattr(function, "__wrapped__", None), depth)
            return file_digest(function.__code__.co_filename), wrapped
        codes = list(_nested_code(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        self.global_names.update(loaded := global_names(function))
        read = self._read_names(function.__globals__, loaded, names, set())
        read += [self._attribute(c, "cell_contents") for c in function.__closure__ or ()]
        for module in _imported_inside(codes, function.__globals__):
            read += self._read_names(vars(module), names, names, {module.__name__})
        constants = [[c for c in code.co_consts if not inspect.iscode(c)] for code in codes]
        if {"environ", "getenv"} & set(names):
            variables = [text for text in chain(*constants) if isinstance(text, str)]
            for name in filter(str.isidentifier, variables):
                read.append(repr(self.snapshot.follow(partial(os.getenv, name), same=operator.eq)))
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
                value = self.snapshot.follow(
                    partial(scope.get, name, _ABSENT), partial(scope.__setitem__, name)
                )
                read.append((name, value))
                is_module = isinstance(value, ModuleType) and value.__name__ not in seen
                if is_module and value.__name__.partition(".")[0] not in _LIBRARIES:
                    read += self._read_names(
                        vars(value), attributes, attributes, seen | {value.__name__}
                    )
        return read

    def _attribute(self, owner: object, name: str) -> Any:
        def read() -> Any:
            try:
                return getattr(owner, name, None)
            except ValueError:  # An empty closure cell.
                return None

        return self.snapshot.follow(read, partial(setattr, owner, name))

    def _member(self, kind: type, name: str) -> None:
        self.snapshot.follow(partial(vars(kind).get, name), partial(setattr, kind, name))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _home(function: FunctionType) -> str:
    """The package that holds the code. `functools.wraps` makes `__module__` name another."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _imported_inside(codes: list[CodeType], scope: dict[str, Any]) -> Iterator[ModuleType]:
    """The user's modules that the code's own import statements name."""
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            if level.argval or step.argval.partition(".")[0] not in _LIBRARIES:
                with suppress(ImportError):
                    yield __import__(step.argval, scope, None, members.argval, level.argval)


def global_names(function: Any) -> list[str]:
    steps = chain.from_iterable(map(dis.get_instructions, _nested_code(function.__code__)))
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


@cache
def file_digest(file: str | Path | None) -> str | None:
    with suppress(OSError):
        return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else None
    return None
