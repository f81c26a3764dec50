"""One dispatch for every kernel: Triton where it can run, and the PyTorch reference elsewhere."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from optpipe import settings
from optpipe.errors import first_line

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_library = torch.library.Library("optpipe", "FRAGMENT")
_binaries_seen: set[str] = set()
_failures: dict[tuple[Any, ...], str] = {}


class Observer(Protocol):
    def count_compile(self) -> None: ...

    def fall_back(self, reason: str) -> None: ...


current_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`triton.jit`, in a form that lets kernel files be imported without Triton."""
    if function is None:
        return lambda function: jit(function, **options)
    return triton.jit(function, **options) if triton else function


def at_compile_time(function: Callable[..., Any]) -> Any:
    """Lets a Triton program call a Python function on constants."""
    return triton.constexpr_function(function) if triton else function


@at_compile_time
def is_compiled() -> bool:
    """False in Triton's interpreter."""
    return not triton.knobs.runtime.interpret


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@cache
def shared_memory(device: torch.device) -> float:
    """The bytes that one program may have."""
    if device.type != "cuda":
        return math.inf
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def why_no_triton(device: torch.device) -> str | None:
    if triton is None:
        return "Triton is not installed"
    if not settings.triton_enabled():
        return "INFERENCE_OPTIMIZE_TRITON is off"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda" or torch.version.hip:
        return "Triton needs a CUDA device"
    if capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or newer"
    return None


def launch(program: Any, grid: tuple[int, ...], /, *args: Any, **options: Any) -> None:
    """Run a Triton program on the device of its first argument, noting any compilation."""
    with torch.cuda.device_of(getattr(args[0], "base", args[0])):  # A descriptor has one.
        binary = program[grid](*args, **options)
    if binary is not None and binary.hash not in _binaries_seen:
        _binaries_seen.add(binary.hash)
        if observer := current_observer.get():
            observer.count_compile()


def or_else(
    name: str, ours: Callable[..., Any], library: Callable[..., Any], first: Tensor, *rest: Any
) -> Any:
    """`ours`, unless it fails on such arguments. Then `library`, as a counted fallback."""
    kind = ours, first.shape, first.dtype, first.device
    if kind not in _failures:
        try:
            return ours(first, *rest)
        except Exception as error:  # Commonly, Triton finds no C compiler to build with.
            if isinstance(error, torch.OutOfMemoryError) or current_observer.get() is None:
                raise
            _failures[kind] = first_line(error)
    if observer := current_observer.get():
        observer.fall_back(f"the {name} kernel cannot run ({_failures[kind]})")
    return library(first, *rest)


def power_of_two_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


def blocks_needed(size: int, block: int) -> int:
    return -(-size // block)


class Kernel:
    """A reference, a `supports` test and a launcher, all with one signature.

    It is also the operator `torch.ops.optpipe.<name>`, which torch.compile and export trace.
    A reference that reads values on the host needs a `fake`, which only makes the result's shape.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        supports: Callable[..., bool],
        launcher: Callable[..., Any],
        memory_format: torch.memory_format = torch.contiguous_format,
        fake: Callable[..., Any] | None = None,
    ) -> None:
        self.name = name
        self.reference = reference
        self.supports = supports
        self.launcher = launcher

        def with_fixed_layout(function: Callable[..., Any]) -> Callable[..., Any]:
            # A tracer must know the strides of the result without knowing which side will run.
            def fixed(result: Any) -> Any:
                if isinstance(result, Tensor):
                    return result.contiguous(memory_format=memory_format)
                return tuple(map(fixed, result))

            return lambda *args: fixed(function(*args))

        _library.define(name + torch.library.infer_schema(reference, mutates_args=()))
        _library.impl(name, with_fixed_layout(self._dispatch), "CompositeExplicitAutograd")
        traced = with_fixed_layout(fake or reference)
        torch.library.register_fake(f"optpipe::{name}", traced, lib=_library)
        self.operator = getattr(torch.ops.optpipe, name).default

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.operator(*args)
        return self._dispatch(*args)

    def _dispatch(self, first: Tensor, *args: Any) -> Any:
        usable = first.numel() > 0 and why_no_triton(first.device) is None
        if usable and self.supports(first, *args):
            return or_else(self.name, self.launcher, self.reference, first, *args)
        return self.reference(first, *args)
