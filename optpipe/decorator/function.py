"""A function as a module, whose parts are the modules and tensors that the function names."""

import inspect
import operator
import threading
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.engine import Applied, optimize
from optpipe.profile import Profile
from optpipe.runtime.changes import NotCopied
from optpipe.runtime.compat import is_tracing
from optpipe.transforms.compile.architecture import OWNED_FUNCTIONS, global_names


class FunctionModule(nn.Module):
    def __init__(self, function: FunctionType, owner: tuple[Any, ...]) -> None:
        super().__init__()
        self.function = function
        self.function_name = function.__qualname__
        self.owner = owner
        """The `self` of a method, in a tuple; otherwise empty."""
        self.tensors: dict[str, Tensor] = {}
        written = inspect.unwrap(function)  # Under such decorators as torch.no_grad().
        self.written = written if inspect.isfunction(written) else function
        self.global_names = global_names(self.written)
        self._optpipe_bound: list[Any] | None = None
        """What the globals were when last gathered, if nothing else can be bound anew."""

    def gather(self) -> None:
        """Names may have been bound to other objects since the last call."""
        scope = self.written.__globals__
        if self._optpipe_bound is not None and all(
            map(operator.is_, map(scope.get, self.global_names), self._optpipe_bound)
        ):
            return
        if not self.written.__closure__ and all(isinstance(o, nn.Module) for o in self.owner):
            self._optpipe_bound = list(map(scope.get, self.global_names))
        found = {name: scope[name] for name in self.global_names if name in scope}
        for name, cell in self._cells().items():
            with suppress(ValueError):
                found[name] = cell.cell_contents
        _update(self.tensors, {name: v for name, v in found.items() if isinstance(v, Tensor)})
        for owner in self.owner:
            found |= {"self": owner} if isinstance(owner, nn.Module) else vars(owner)
        _update(self._modules, {name: v for name, v in found.items() if isinstance(v, nn.Module)})

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        replaced = self.tensors and self.written is self.function and is_tracing()
        function = self._with_placeholders() if replaced else self.function
        return function(*self.owner, *args, **kwargs)

    def _cells(self) -> dict[str, CellType]:
        names = self.written.__code__.co_freevars
        return dict(zip(names, self.written.__closure__ or (), strict=True))

    def _with_placeholders(self) -> FunctionType:
        """A copy of the function that reads `tensors`, where the tracer has put its own."""
        written, tensors = self.written, self.tensors
        cells = [CellType(tensors[n]) if n in tensors else c for n, c in self._cells().items()]
        scope = written.__globals__ | {n: tensors[n] for n in self.global_names if n in tensors}
        copy = FunctionType(written.__code__, scope, None, written.__defaults__, tuple(cells))
        copy.__kwdefaults__ = written.__kwdefaults__
        return copy


def _update(kept: dict[str, Any], found: dict[str, Any]) -> None:
    if kept.keys() != found.keys():
        kept.clear()
    kept.update(found)


class _Optimized(NotCopied):
    """By function: its module and its handle. A copy of the owner starts with none."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self.functions: dict[FunctionType, tuple[FunctionModule, Applied]] = {}


class StaticFunction:
    def __init__(self, function: FunctionType, profile: Profile, strict: bool) -> None:
        self.function = function
        self.profile = profile
        self.strict = strict
        self._is_method = next(iter(inspect.signature(function).parameters), None) == "self"
        self._unowned = _Optimized()
        self._lock = threading.RLock()

    def applied(self, owner: object = None) -> Applied | None:
        return self._kept_by(owner).functions.get(self.function, (None, None))[1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_tracing():
            return self.function(*args, **kwargs)
        first = args[0] if args else None
        has_owner = isinstance(first, nn.Module) or (self._is_method and hasattr(first, "__dict__"))
        owner = first if has_owner else None
        module, applied = self._kept_by(owner).functions.get(self.function) or self._optimize(owner)
        with applied._monitor.lock:
            module.gather()
            return module.forward(*args[has_owner:], **kwargs)

    def _optimize(self, owner: object) -> tuple[FunctionModule, Applied]:
        with self._lock:
            functions = self._kept_by(owner).functions
            if self.function not in functions:
                module = FunctionModule(self.function, () if owner is None else (owner,))
                applied = optimize(module, self.profile, strict=self.strict)
                functions[self.function] = module, applied
            return functions[self.function]

    def _kept_by(self, owner: object) -> _Optimized:
        """An owner holds its own graphs, so that they are freed with it."""
        if owner is None:
            return self._unowned
        kept = vars(owner).get(OWNED_FUNCTIONS)
        if kept is None or kept.owner is not owner:
            with self._lock:
                kept = vars(owner).get(OWNED_FUNCTIONS)
                if kept is None or kept.owner is not owner:
                    kept = vars(owner)[OWNED_FUNCTIONS] = _Optimized(owner)
        return kept
