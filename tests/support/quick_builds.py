"""Makes tracing and AOTInductor's builds cheaper on the CPU.

Most of a small build goes to PyTorch's own runtime, which is pasted into every wrapper. Here it is
compiled once and linked to each. All the generated code is still compiled and run, and the kernels
are optimized as they are for users.
"""

import hashlib
import re
import shlex
import typing
from functools import cache, partial
from pathlib import Path

import torch
from filelock import FileLock
from torch._export import utils as export_utils
from torch._inductor import config, cpp_builder
from torch._inductor.runtime.cache_dir_utils import cache_dir

RUNTIME = re.compile(r'// Definition of AOTI runtime interface.*?\} // extern "C"\n', re.DOTALL)
BASE_CLASS = (
    "template class torch::aot_inductor::AOTInductorModelBase"
    "<torch::aot_inductor::AOTInductorModel>;\n"
)


def install():
    config.aot_inductor.compile_wrapper_opt_level = "O0"
    if hasattr(config.aot_inductor, "enable_line_tables"):  # Not in torch 2.11.
        config.aot_inductor.enable_line_tables = False
    cpp_builder.run_compile_cmd = partial(run_split, cpp_builder.run_compile_cmd, {})
    # Each export would list PyTorch's composite operators once for every namespace, and evaluate
    # an annotation thousands of times. typing's Callable remembers its subscripts.
    export_utils._materialize_cpp_cia_ops = cache(export_utils._materialize_cpp_cia_ops)
    torch._ops.Callable = typing.Callable


def run_split(run, runtimes, command, cwd):
    """`runtimes` has the object that each wrapper's object must be linked with."""
    compiler, first, *rest = shlex.split(command)
    if first in runtimes:
        return run(shlex.join([compiler, first, runtimes[first], *rest]), cwd)
    text = Path(first).read_text() if first.endswith(".wrapper.cpp") else ""
    if not (runtime := RUNTIME.search(text)):
        return run(command, cwd)
    *flags, _, target = rest

    def compile_to(source, path):
        Path(cwd, "part.cpp").write_text(source)
        run(shlex.join([compiler, "part.cpp", *flags, "-o", str(path)]), cwd)

    compile_to(text.replace(runtime[0], f"extern {BASE_CLASS}"), target)
    shared = text[: runtime.end()] + BASE_CLASS
    # The flags name a precompiled header, whose name is a digest of PyTorch's headers.
    digest = hashlib.sha256(repr((compiler, flags, shared)).encode()).hexdigest()
    built = Path(cache_dir(), f"runtime-{digest}.o")
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            compile_to(shared, unfinished := built.with_suffix(".part"))
            unfinished.replace(built)
    runtimes[target] = str(built)
