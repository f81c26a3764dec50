"""What is changed in PyTorch's tracer and compiler while a graph is built, and why."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def applied(on_gpu: bool) -> Iterator[None]:
    from torch._inductor import config, cpu_vec_isa, exc
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    select = torch._C._select_conv_backend
    if on_gpu:
        select = partial(_with_cudnn, torch._C._get_cudnn_enabled(), select)
    else:
        select = partial(_without_guards, select)
    declare = _with_lasting_writers(CppWrapperCpu.codegen_int_array_var)
    # Unless it asserts sizes, torch 2.16 leaves some undefined, such as a mask's length.
    define_sizes = config.patch(size_asserts=True)(PythonWrapperCodegen.codegen_inputs)
    with (
        # The tracer warns about itself, and logs a traceback for an error that it then raises.
        warnings.catch_warnings(action="ignore"),
        patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        # Where code branches on a value, it prints the graph so far, twice. We fall back instead.
        patch.object(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True),
        patch("torch.export._trace.print", lambda *_, **__: None, create=True),
        # For a line that it does not log, torch 2.11 prints all that leads up to a custom
        # operator, in a time that is exponential in the model's depth.
        patch.object(exc.OperatorIssue, "operator_str", staticmethod(lambda name, *_: str(name))),
        patch.object(CppWrapperCpu, "codegen_int_array_var", declare),
        patch.object(PythonWrapperCodegen, "codegen_inputs", define_sizes),
        patch.object(torch._C, "_select_conv_backend", select),
        # Each of the CPU's instruction sets would be tried, in a new process that imports torch.
        patch.object(cpu_vec_isa, "valid_vec_isa_list", list) if on_gpu else nullcontext(),
    ):
        yield


def _with_lasting_writers(declare: Callable[..., str]) -> Callable[..., str]:
    """torch 2.11 remembers a declaration by the id of a bound method that is then freed. When
    another method gets that id, the C++ uses a name that it has not declared."""
    writers: dict[Any, Any] = {}

    def declare_once(
        wrapper: Any, int_array: str, writeline: Any, *args: Any, **kwargs: Any
    ) -> str:
        writeline = writers.setdefault(writeline, writeline)
        return declare(wrapper, int_array, writeline, *args, **kwargs)

    return declare_once


def _with_cudnn(enabled: bool, select_backend: Any, *args: Any, **kwargs: Any) -> Any:
    """The tracer turns cuDNN off, and so takes a channels-last convolution's result for a
    contiguous one. The compiler inherits that, and transposes every image and filter to match."""
    while_tracing = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(enabled)
    try:
        return select_backend(*args, **kwargs)
    finally:
        torch._C._set_cudnn_enabled(while_tracing)


def _without_guards(select_backend: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Choosing a CPU convolution's backend asks if the batch is under 16, which would become a
    guard. The graph does not depend on the answer: the backend is chosen again when it runs."""
    sizes = getattr(getattr(input, "fake_mode", None), "shape_env", None)
    with sizes.suppress_guards() if sizes else nullcontext():
        return select_backend(input, *args, **kwargs)
