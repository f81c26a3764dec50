"""Make one matmul of several that share an input, such as q, k and v.

Weights are inputs of the graph, so they are concatenated at every call. That is done only where
it pays: on a GPU, small weights; on a CPU, an input that is tall for every shape allowed.
"""

import math
import operator
from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from optpipe.runtime.compat import OpOverload, tree_leaves
from optpipe.transforms.compile.passes.nodes import (
    aten,
    inserting,
    is_metadata_check,
    retrace,
    same_layout,
    value_of,
)

MAX_GPU_BYTES = 2**23
"""Of the joined matrix. Copying this much takes about as long as the launches that are saved."""
MIN_ROWS = 1024
MIN_SAVING = 2
"""Input elements that are no longer read again, for each one that concatenation reads or writes."""
ALIGNMENT = 8  # Attention kernels need each slice of the result to start on 16 bytes.

_WIDTH_AXIS: dict[Any, int] = {aten.linear.default: 0, aten.matmul.default: 1, aten.mm.default: 1}
_SEES_STORAGE = ("as_strided", "sym_stride", "sym_storage_offset", "_reshape_alias")


def run(program: ExportedProgram) -> int:
    groups: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in program.graph.nodes:
        if _is_joinable(node):
            groups[node.target, node.args[0], len(_weights(node))].append(node)
    return sum(_join(siblings) for siblings in groups.values() if _pays(siblings))


def _weights(matmul: Node) -> list[Any]:
    """The matrix, and the bias if there is one."""
    return [argument for argument in matmul.args[1:] if argument is not None]


def _width(matmul: Node) -> int:
    return value_of(matmul).shape[-1]


def _is_joinable(node: Node) -> bool:
    if node.target not in _WIDTH_AXIS or node.kwargs:
        return False
    weights = _weights(node)
    matrix, *biases = map(value_of, weights)
    return (
        all(weight.op == "placeholder" for weight in weights)
        and matrix.ndim == 2
        and all(isinstance(size, int) for size in matrix.shape)
        and all(bias.shape == (_width(node),) and bias.dtype == matrix.dtype for bias in biases)
        and _width(node) % ALIGNMENT == 0
    )


def _pays(siblings: list[Node]) -> bool:
    if len(siblings) < 2:
        return False
    matrices = [value_of(_weights(sibling)[0]) for sibling in siblings]
    if matrices[0].is_cuda:
        return sum(matrix.numel() * matrix.itemsize for matrix in matrices) <= MAX_GPU_BYTES
    rows = math.prod(value_of(siblings[0]).shape[:-1])
    saved, moved = (len(siblings) - 1) * rows, 2 * sum(map(_width, siblings))
    return statically_known_true(rows >= MIN_ROWS) and statically_known_true(
        saved >= MIN_SAVING * moved
    )


def _join(siblings: list[Node]) -> bool:
    first, graph = siblings[0], siblings[0].graph
    last_before = first.prev
    with inserting(before=first) as add:
        matrices, *biases = map(list, zip(*map(_weights, siblings), strict=True))
        joined = add(
            first.target,
            first.args[0],
            add(aten.cat.default, matrices, _WIDTH_AXIS[first.target]),
            *(add(aten.cat.default, bias) for bias in biases),
        )
        slices, start = {}, 0
        for sibling in siblings:
            slices[sibling] = add(aten.slice.Tensor, joined, -1, start, start + _width(sibling))
            start += _width(sibling)
        restrided = _follow_strides({old: value_of(new) for old, new in slices.items()})

    if restrided is None:
        while first.prev is not last_before:
            graph.erase_node(first.prev)
        return False
    for node, value in restrided.items():
        node.meta["val"] = value
        node.meta.pop("tensor_meta", None)
    for sibling, part in slices.items():
        sibling.replace_all_uses_with(part)
        graph.erase_node(sibling)
    return True


def _follow_strides(values: dict[Node, Any]) -> dict[Node, Any] | None:
    """Every value whose layout changes with these, or None if something needs the old layout.

    Copying a slice to make it dense would cost more than joining saves.
    """
    for node in next(iter(values)).graph.nodes:
        if node in values or not any(source in values for source in node.all_input_nodes):
            continue
        if node.target is aten.sym_size.int or is_metadata_check(node):
            continue
        if not _takes_any_layout(node):
            return None
        try:
            value = retrace(node, values)
        except (RuntimeError, ValueError):  # A view that these strides do not allow.
            return None
        pairs = zip(tree_leaves(value), tree_leaves(value_of(node)), strict=True)
        if any(isinstance(new, Tensor) and not same_layout(new, old) for new, old in pairs):
            values[node] = value
    return values


def _takes_any_layout(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload):
        return target is operator.getitem
    return (
        target.namespace in ("aten", "optpipe")
        and not any(word in target.name() for word in _SEES_STORAGE)
        and not node.meta.get("unbacked_bindings")  # Tracing it again would invent new sizes.
    )
