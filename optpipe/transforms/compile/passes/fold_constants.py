"""Compute once the small tensors that depend on no input, such as a table of frequencies.

Weights, other tensors that the model holds and symbolic sizes are all inputs, and never folded.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node, map_arg

from optpipe.runtime.compat import DisableAutocast, OpOverload, tree_leaves
from optpipe.transforms.compile.passes.nodes import (
    erase_if_unused,
    is_view,
    replace,
    same_layout,
    value_of,
)

MAX_ELEMENTS = 1 << 16
"""Of any tensor on the way. A larger one is likely cheaper to recompute than to store and read."""


def run(program: ExportedProgram) -> int:
    values = _evaluate(program)
    inputs = [value_of(node) for node in program.graph.find_nodes(op="placeholder")]
    devices = {value.device for value in inputs if isinstance(value, Tensor)}
    # A constant on the host would be copied to the accelerator at every call.
    devices = devices - {torch.device("cpu")} or devices
    folded = 0
    for node, value in reversed(values.items()):
        if not erase_if_unused(node) and _is_worth_storing(node, value) and value.device in devices:
            replace(node, _add_constant(program, node, value))
            folded += 1
    return folded


def _evaluate(program: ExportedProgram) -> dict[Node, Any]:
    values: dict[Node, Any] = {}
    for node in program.graph.nodes:
        if all(n in values for n in node.all_input_nodes) and _is_pure(node) and _is_small(node):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                with DisableAutocast():
                    values[node] = node.target(*args, **kwargs)
            except (RuntimeError, IndexError):
                continue  # The call itself will raise this, as it does in eager.
    return values


def _is_pure(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload):
        return target is operator.getitem
    return (
        target.namespace == "aten"
        and not target._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in target.tags
        and "empty" not in target.name()
    )


def _is_small(node: Node) -> bool:
    return all(
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not value.is_meta
        and all(isinstance(size, int) for size in value.shape)
        and value.numel() <= MAX_ELEMENTS
        for value in tree_leaves(value_of(node))
    )


def _is_worth_storing(node: Node, value: Any) -> bool:
    """Inductor writes a bare `arange` or `full` into the kernel that uses it; views are free."""
    return (
        isinstance(value, Tensor)
        and bool(node.all_input_nodes)
        and not is_view(node)
        and value.numel() > 0
        and value.dtype == value_of(node).dtype
        and same_layout(value, value_of(node))
    )


def _add_constant(program: ExportedProgram, node: Node, value: Tensor) -> Node:
    """An exported program holds a constant as an input that comes before the user's."""
    graph, specs = program.graph, program.graph_signature.input_specs
    position = sum(spec.kind != InputKind.USER_INPUT for spec in specs)
    with graph.inserting_before(list(graph.nodes)[position]):
        constant = graph.placeholder(f"folded_{node.name}")
    constant.target = constant.name
    constant.meta["val"] = value_of(node).fake_mode.from_tensor(value, static_shapes=True)
    argument = TensorArgument(constant.name)
    specs.insert(position, InputSpec(InputKind.CONSTANT_TENSOR, argument, constant.name))
    program.constants[constant.name] = value
    return constant
