"""Keeping a graph's indices inside its tables.

Inductor's own check ends the process on a CPU, and the CUDA context on a GPU. It would also fire in
a replay whose result is about to be discarded, because the model has changed. So the graph clamps
its indices and returns whether all were in range, which is asserted only when its result is used.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from optpipe.runtime.compat import HigherOrderOperator, OpOverload, pytree
from optpipe.transforms.compile.passes.nodes import aten, inserting, is_view, value_of

_INDEX_TYPES = (torch.int32, torch.int64)
_FROM_END = (aten.index.Tensor, aten.index_put.default)
_ALONG_A_DIMENSION = (
    *(aten.gather.default, aten.index_select.default, aten.index_add.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.index_copy.default),
)
_TAKE_ANY_INTEGERS = {
    *("_assert_tensor_metadata", "sym_size", "sym_numel", "sym_stride", "_to_copy", "copy"),
    *("cat", "stack", "repeat", "pad", "constant_pad_nd", "roll", "flip", "tril", "triu"),
    *("sum", "cumsum", "diff", "all", "any", "min", "max", "amin", "amax", "argmin", "argmax"),
    *("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like", "empty_like"),
    *("slice_scatter", "select_scatter", "where", "rsub", "floor_divide", "__and__", "__or__"),
}
"""Operators that no value can make read out of bounds, besides pointwise ones and views."""


def clamp_indices(program: ExportedProgram) -> tuple[int, bool]:
    """Returns how many outputs were added, and whether no values of its inputs can make it fail.

    There is one such output for each device: whether its indices were all in range.
    """
    from_inputs = _computed_from_inputs(program)
    takes_any_values = not any(_may_fail(node, from_inputs) for node in program.graph.nodes)
    flags: dict[torch.device, Node] = {}
    for node in list(program.graph.nodes):
        for place, dim, index in list(_indices_of(node)):
            device = value_of(index).device
            # Other indices depend on sizes alone, and a replay has the sizes of its capture.
            if device.type == "cpu" or index in from_inputs:
                flags[device] = _clamp(node, place, dim, index, flags.get(device))
    _add_outputs(program, list(flags.values()))
    return len(flags), takes_any_values


def _indices_of(node: Any) -> Iterator[tuple[int, int, Node]]:
    """Each index tensor of `node`: its place among the arguments, and its table's dimension."""
    if node.target is aten.embedding.default:
        yield 1, 0, node.args[1]
    elif node.target in _ALONG_A_DIMENSION and value_of(node.args[0]).ndim:
        yield 2, node.args[1], node.args[2]
    elif node.target in _FROM_END:
        given = [(1, dim, index) for dim, index in enumerate(node.args[1]) if index is not None]
        if all(value_of(index).dtype in _INDEX_TYPES for *_, index in given):
            yield from given


def _clamp(node: Any, place: int, dim: int, index: Node, earlier: Node | None) -> Node:
    """Returns the flag of this index and the `earlier` ones."""
    table, from_end = node.args[0], node.target in _FROM_END
    size = value_of(table).shape[dim]
    with inserting(node) as add:
        if isinstance(size, torch.SymInt):
            size = add(aten.sym_size.int, table, dim)
            low, high = add(operator.mul, size, -1) if from_end else 0, add(operator.sub, size, 1)
        else:
            low, high = -size if from_end else 0, size - 1
        clamped = add(aten.clamp.default, index, low, high)
        flag = add(aten.all.default, add(aten.eq.Tensor, clamped, index))
        flag = add(aten.logical_and.default, earlier, flag) if earlier else flag
    # One tensor may index several dimensions, or be the table too.
    indices = node.args[place]
    node.update_arg(place, [*indices[:dim], clamped, *indices[dim + 1 :]] if from_end else clamped)
    return flag


def _add_outputs(program: ExportedProgram, added: list[Node]) -> None:
    (output,) = program.graph.find_nodes(op="output")
    results = (*output.args[0], *added)
    output.args = (results,)
    program.graph_signature.output_specs += [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in added
    ]
    signature = program.module_call_graph[0].signature
    assert signature is not None
    signature.out_spec = pytree.tree_structure(results)
    program.graph_module.recompile()


def _computed_from_inputs(program: ExportedProgram) -> set[Node]:
    """What depends on the values, not just the sizes, of arguments or weights."""
    inputs = set(program.graph_signature.user_inputs)
    found: set[Node] = set()
    for node in program.graph.nodes:
        reads_values = node.target is not aten.sym_size.int
        if node.name in inputs or (reads_values and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _may_fail(node: Node, from_inputs: set[Node]) -> bool:
    """Any operator that is not known to be harmless may use integers as indices."""
    target = node.target
    if node not in from_inputs or not isinstance(target, OpOverload):
        return isinstance(target, HigherOrderOperator)
    name = target.overloadpacket.__name__
    if target.namespace not in ("aten", "optpipe") or name == "_assert_async":
        return True
    is_harmless = torch.Tag.pointwise in target.tags or is_view(node) or name in _TAKE_ANY_INTEGERS
    if is_harmless or any(_indices_of(node)):
        return False
    values = (value_of(argument) for argument in node.all_input_nodes if argument in from_inputs)
    return any(isinstance(value, Tensor) and value.dtype in _INDEX_TYPES for value in values)
