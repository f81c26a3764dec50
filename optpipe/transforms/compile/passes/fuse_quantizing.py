"""Fuse fp8's scaling of activations into whatever makes them.

As plain arithmetic, Inductor fuses it into a norm. After a feed-forward's activation the rows are
so long that it would compute them twice, and one of our kernels holds each in registers instead.
"""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from optpipe.kernels.dispatch import why_no_triton
from optpipe.kernels.quant import quantize_rows as kernels
from optpipe.kernels.quant.fp8_rows import FP8
from optpipe.transforms.compile.passes.nodes import aten, inserting, value_of

_NO_CHANGE = (aten.clone.default, aten.alias.default, aten.dropout.default)
_KERNELS = {
    ("gelu", False): kernels.gelu_fp8,
    ("gelu", True): kernels.gelu_beside_fp8,
    ("swiglu", False): kernels.swiglu_fp8,
    ("swiglu", True): kernels.swiglu_beside_fp8,
}


def run(program: ExportedProgram) -> int:
    nodes = program.graph.find_nodes(op="call_function", target=kernels.quantize_rows.operator)
    done: dict[Node, tuple[Node, Node]] = {}  # Layers that read one input share its rows.
    for node in nodes:
        (x,) = node.all_input_nodes
        if x not in done:
            done[x] = _by_kernel(x, node) or _by_arithmetic(x, node)
        for part in list(node.users):
            part.replace_all_uses_with(done[x][part.args[1]])
            program.graph.erase_node(part)
        program.graph.erase_node(node)
    return len(nodes)


def _by_arithmetic(x: Node, node: Node) -> tuple[Node, Node]:
    """`fp8_rows.quantize`."""
    with inserting(before=node) as add:
        x = add(aten._to_copy.default, x, dtype=torch.float32)
        sizes = add(aten.amax.default, add(aten.abs.default, x), [-1])
        scales = add(aten.div.Tensor, add(aten.clamp_min.default, sizes, 1e-12), 448)
        scaled = add(aten.div.Tensor, x, add(aten.unsqueeze.default, scales, -1))
        return add(aten._to_copy.default, scaled, dtype=FP8), scales


def _by_kernel(x: Any, node: Node) -> tuple[Node, Node] | None:
    if why_no_triton(value_of(x).device):
        return None
    left: list[Node] = []
    if x.target is aten.cat.default and x.args[1:] in ((-1,), (value_of(x).ndim - 1,)):
        *left, x = x.args[0]
    name, inputs = _activation(x)
    if not name or len(left) > 1:
        return None
    with inserting(before=node) as add:
        both = add(_KERNELS[name, bool(left)].operator, *left, *inputs)
        return add(operator.getitem, both, 0), add(operator.getitem, both, 1)


def _activation(x: Any) -> tuple[str | None, list[Node]]:
    while x.target in _NO_CHANGE:
        x = x.args[0]
    if x.target is aten.gelu.default and x.kwargs.get("approximate") == "tanh":
        return "gelu", x.all_input_nodes
    if x.target is aten.mul.Tensor and len(factors := x.all_input_nodes) == 2:
        gate, up = sorted(factors, key=lambda factor: factor.target is not aten.silu.default)
        if gate.target is aten.silu.default:
            return "swiglu", [*gate.all_input_nodes, up]
    return None, []
