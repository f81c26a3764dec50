"""Tracing one kind of call with torch.export, and compiling it with Inductor."""

import operator
import os
import random
import shutil
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from optpipe.errors import OptpipeError, abridge, first_line
from optpipe.runtime.compat import disable_current_modes
from optpipe.transforms.compile import NotStatic, Untraceable, trees, workarounds
from optpipe.transforms.compile.agreement import rounding_of
from optpipe.transforms.compile.axes import Axes
from optpipe.transforms.compile.bounds import clamp_indices
from optpipe.transforms.compile.library import GRAPH, PACKAGE, Details
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.cuda_graphs import cuda

_build_lock = threading.RLock()  # The tracer and the compiler keep their state in globals.
_INDUCTOR_OPTIONS = {"cpp.dynamic_threads": True}  # Another process may have other cores.


class Call(NamedTuple):
    entry: str
    """The name of `function` within its model."""
    function: Callable[..., Any]
    layout: trees.Layout
    """Of `(args, kwargs)`."""
    classes: dict[str, type]
    tensors: list[Tensor]

    def arguments_with(self, tensors: Sequence[Tensor]) -> Any:
        return trees.joiner(self.layout, self.classes)(iter(tensors))

    def make_with(self, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = self.arguments_with(tensors)
        return self.function(*args, **kwargs)

    def as_traced(self, axes: Axes) -> "Call":
        """The same call with no varying size of 1, which the tracer would take for a constant."""
        return self._replace(tensors=list(map(_example, self.tensors, axes.shapes)))


def require_compiler() -> None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler) is None:
        raise OptpipeError(
            f"The compile rule needs a C++ compiler, and '{compiler}' was not found. Install one "
            "(on Debian, `apt install g++`), name yours in CXX, or remove the rule."
        )


Backend = Callable[[Any, dict[str, Any], Path], None]
"""Compiles an exported program, with these of Inductor's options, into a folder."""


def compile_package(program: Any, options: dict[str, Any], folder: Path) -> None:
    require_compiler()
    path = str(folder / PACKAGE)
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)


def build(
    backend: Backend,
    call: Call,
    model: ModelState,
    axes: Axes,
    deleted: Collection[str],
    replayed: bool,
    folder: Path,
) -> dict[str, type]:
    """Write a library's files into `folder`. Returns the classes in its result."""
    from optpipe.transforms.compile import passes

    gpus = {tensor.device for tensor in model.weights.read() + call.tensors if tensor.is_cuda}
    options: dict[str, Any] = _INDUCTOR_OPTIONS | passes.inductor_options(deleted)
    if gpus and replayed:  # The host's code runs once, and optimizing it is most of a build.
        options["aot_inductor.compile_wrapper_opt_level"] = "O0"
    with (
        _build_lock,
        cuda.capture_lock,  # Tuning kernels draws random inputs.
        disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(gpus),
        workarounds.applied(on_gpu=bool(gpus)),
    ):
        stage = "traced"
        try:
            program, result, classes = _trace(call, model, axes)
            stage = "compiled"
            sizes = _traced_sizes(program, axes)
            rounding = rounding_of(program.graph)
            changed = passes.run_passes(program, deleted, replayed)
            bounds = clamp_indices(program)
            graph = program.graph_module.print_readable(print_output=False)
            (folder / GRAPH).write_text(graph, encoding="utf-8")
            backend(program, options, folder)
        except (NotStatic, OptpipeError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Untraceable(f"cannot be {stage} ({first_line(error)[:200]})") from error
        Details(result, list(classes), _guards(sizes), changed, rounding, *bounds).write(folder)
    return classes


def _trace(call: Call, model: ModelState, axes: Axes) -> tuple[Any, trees.Layout, dict[str, type]]:
    weights = model.weights
    count, results, layouts = len(call.tensors), trees.Splitter(results=True), []

    class Function(nn.Module):  # It owns no weights, so export finds none to keep.
        def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
            for axis, size in axes.sizes(inputs).items():
                for n, dim in axes.places()[axis]:
                    torch._check(inputs[n].shape[dim] == size)
            with weights.replaced_by(inputs[count:]) as assigned, _without_host_randomness():
                args, kwargs = call.arguments_with(inputs[:count])
                layouts.append(results.split(call.function(*args, **kwargs)))
            _refuse_changed_arguments(call.layout, inputs[:count], (args, kwargs))
            if assigned:
                raise NotStatic(f"changes its own attributes ({abridge(dict.fromkeys(assigned))})")
            return tuple(results.tensors)

    inputs = [*call.as_traced(axes).tensors, *(t.detach() for t in weights.read())]
    varying: list[dict[int, Any]] = [{} for _ in inputs]
    for axis, (low, high) in axes.ranges:
        for n, dim in axes.places()[axis]:
            # AUTO lets the model narrow the range. The guards record where it did.
            varying[n][dim] = torch.export.Dim.AUTO(min=max(low, 2), max=high)
    with _without_python_effects(model):
        program = torch.export.export(
            Function(), (inputs,), dynamic_shapes=(varying,), strict=False
        )
    _refuse_outside_tensors(program)
    program = program.run_decompositions({})
    _refuse_effects(program)
    return program, layouts[-1], results.classes


@contextmanager
def _without_python_effects(model: ModelState) -> Iterator[None]:
    """Tracing runs the model's Python. Its effects are taken back, or a fallback repeats them."""
    try:
        yield
        if not model.is_current():
            raise NotStatic("changes a global, a config or another object as it runs")
    finally:
        model.snapshot.restore()


@contextmanager
def _without_host_randomness() -> Iterator[None]:
    """A number drawn by Python or NumPy would become a constant of the graph."""
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state(legacy=True)
    yield
    numpy_after: Any = np.random.get_state(legacy=True)
    if random.getstate() != python_state or not all(map(np.array_equal, numpy_state, numpy_after)):
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        raise NotStatic("draws random numbers from Python or NumPy")


def _example(tensor: Tensor, shape: Sequence[int | str]) -> Tensor:
    sizes = [
        max(n, 2) if isinstance(s, str) else n for n, s in zip(tensor.shape, shape, strict=True)
    ]
    return tensor.detach().expand(sizes).clone(memory_format=torch.contiguous_format)


def _refuse_changed_arguments(layout: trees.Layout, tensors: list[Tensor], arguments: Any) -> None:
    """The function was given copies of the caller's lists and dicts."""
    after = trees.Splitter(results=True, mappings=True)
    if after.split(arguments) != layout or not all(map(operator.is_, after.tensors, tensors)):
        raise NotStatic("changes a list or a dict among its arguments")


def _refuse_outside_tensors(program: Any) -> None:
    """Only a literal in the code, such as `torch.tensor(0.5)`, may become a constant."""
    inputs = set(program.graph_signature.user_inputs)
    for node in program.graph.find_nodes(op="placeholder"):
        is_literal = all(u.target is torch.ops.aten.lift_fresh_copy.default for u in node.users)
        if node.name not in inputs and not is_literal:
            raise NotStatic("reads a tensor that is neither an argument nor its own attribute")


def _refuse_effects(program: Any) -> None:
    if any("MUTATION" in spec.kind.name for spec in program.graph_signature.output_specs):
        raise NotStatic("changes an argument or a buffer in place (is it in training mode?)")
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
                continue
            names = [argument.name for argument in node.target._schema.arguments]
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            # Attention is tagged as random for the sake of its dropout.
            if "dropout_p" not in names or given.get("dropout_p"):
                raise NotStatic("draws random numbers (is it in training mode?)")


def _traced_sizes(program: Any, axes: Axes) -> list[Any]:
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    inputs = [values[name] for name in program.graph_signature.user_inputs]
    return list(axes.sizes(inputs).values())


def _guards(sizes: list[Any]) -> str | None:
    """AOTInductor checks none of its assumptions about sizes, so the caller must."""
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    if not symbolic:
        return " and ".join(f"L['t{n}'] == {size}" for n, size in enumerate(sizes)) or None
    return symbolic[0].node.shape_env.produce_guards_expression(sizes, ignore_static=False)
