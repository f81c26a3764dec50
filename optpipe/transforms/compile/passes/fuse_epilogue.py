"""Fuse a matmul with the elementwise steps and the change of layout that follow it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from optpipe.kernels.matmul.epilogue import VECTOR
from optpipe.kernels.matmul.fused_matmul import matmul_epilogue
from optpipe.transforms.compile.passes.nodes import (
    MATMULS,
    aten,
    become,
    erase_if_unused,
    inserting,
    is_stored_anyway,
    real_users,
    takes_a_kernel,
    value_of,
)

MIN_RAGGED_WIDTH = 1024

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_BINARY: dict[Any, str] = {aten.add.Tensor: "add", aten.mul.Tensor: "mul"}
_UNARY = {aten.relu.default: "relu", aten.silu.default: "silu", aten.gelu.default: "gelu"}

# GELU as GPT-2 spells it out. `...` is its argument.
_CUBIC = ("add", ..., ("mul", ("pow", ..., 3), 0.044715))
_TANH_GELU = ("mul", ("mul", ..., 0.5), ("add", ("tanh", ("mul", _CUBIC, (2 / math.pi) ** 0.5)), 1))


@dataclass(frozen=True)
class Chain:
    """A matmul and some of what follows. Its last node holds the kernel's result, reshaped."""

    nodes: tuple[Node, ...]
    a: Node
    b: Node
    steps: tuple[str, ...]
    operands: tuple[Node, ...]
    order: tuple[int, ...]
    rows: tuple[Any, ...] | None = None
    """The sizes that the rows of `a` take, if they were reshaped."""
    group_size: int = 0
    final_shape: Any = None

    @property
    def end(self) -> Node:
        return self.nodes[-1]

    @property
    def is_permuted(self) -> bool:
        return list(self.order) != sorted(self.order)

    @property
    def has_matmul_axes(self) -> bool:
        return not (self.group_size or self.is_permuted) and self.final_shape is None


def run(program: ExportedProgram, replayed: bool) -> int:
    fused = 0
    for node in [node for node in program.graph.nodes if node.target in MATMULS]:
        if (start := _start(node)) and takes_a_kernel(node, replayed):
            endings = [start] if _is_ragged(start) else []
            endings += [chain for chain in _extensions(start) if _pays(chain, start)]
            if endings:
                _fuse(endings[-1])
                fused += 1
    return fused


def _start(matmul: Node) -> Chain | None:
    arguments: list[Any] = [argument for argument in matmul.args if argument is not None]
    if matmul.target is aten.addmm.default:
        arguments.append(arguments.pop(0))
    a, b, *bias = arguments
    left, right = value_of(a), value_of(b)
    fits = (
        not matmul.kwargs
        and left.dtype in (torch.float16, torch.bfloat16)
        and 2 <= right.ndim <= left.ndim <= 3
        and (right.ndim == 2 or _same(right.shape[0], left.shape[0]))
        and all(isinstance(size, int) and size > 0 for size in right.shape[-2:])
    )
    order = tuple(range(left.ndim))
    return Chain((matmul,), a, b, ("add",) * len(bias), tuple(bias), order) if fits else None


def _extensions(chain: Chain) -> Iterator[Chain]:
    while longer := _extend(chain):
        yield (chain := longer)


def _pays(chain: Chain, start: Chain) -> bool:
    """The library adds a bias itself, and Inductor joins steps to any kernel that it writes."""
    return (
        (chain.steps != start.steps or chain.is_permuted)
        and _is_dense(value_of(chain.end))
        and is_stored_anyway(chain.end)
    )


def _is_ragged(start: Chain) -> bool:
    """Rows of the result that are not aligned, as GPT-2's logits, cost the library six times."""
    depth, width = value_of(start.a).shape[-1], value_of(start.end).shape[-1]
    is_worth_it = width >= MIN_RAGGED_WIDTH and _is_dense(value_of(start.end))
    return is_worth_it and width % VECTOR != 0 and _same(depth % VECTOR, 0)


def _is_dense(value: Tensor) -> bool:
    return all(
        _same(size, 1) or _same(value.stride(dim), math.prod(value.shape[dim + 1 :]))
        for dim, size in enumerate(value.shape)
    )


def _extend(chain: Chain) -> Chain | None:
    if nodes := _spelled_out_gelu(chain.end):
        return replace(chain, nodes=(*chain.nodes, *nodes), steps=(*chain.steps, "gelu_tanh"))
    if len(users := real_users(chain.end)) != 1:
        return None
    node, before = users[0], value_of(chain.end)
    longer = replace(chain, nodes=(*chain.nodes, node))
    if node.target is aten.clone.default:
        return longer
    if node.target in _UNARY:
        is_tanh = node.kwargs.get("approximate") == "tanh"
        return replace(longer, steps=(*chain.steps, _UNARY[node.target] + "_tanh" * is_tanh))
    if node.target in _BINARY and chain.has_matmul_axes:
        return _with_operand(longer, chain.end)
    if node.target in _RESHAPES:
        return _reshaped(longer, before)
    if chain.final_shape is None and (dims := _permutation(node, before.ndim)):
        return replace(longer, order=tuple(chain.order[dim] for dim in dims))
    return None


def _with_operand(chain: Chain, source: Node) -> Chain | None:
    node, before = chain.end, value_of(source)
    others = [argument for argument in node.args if argument is not source]
    if len(others) != 1 or node.kwargs or not isinstance(others[0], Node):
        return None
    operand = value_of(others[0])
    fits = (
        isinstance(operand, Tensor)
        and (operand.dtype, operand.device) == (before.dtype, before.device)
        and _same(tuple(value_of(node).shape), tuple(before.shape))
    )
    steps, operands = (*chain.steps, _BINARY[node.target]), (*chain.operands, others[0])
    return replace(chain, steps=steps, operands=operands) if fits else None


def _reshaped(chain: Chain, before: Tensor) -> Chain:
    """A reshape may regroup the rows and split the columns. Any other is left for the end."""
    sizes: Any = chain.end.args[1]
    after = value_of(chain.end).shape
    rows_are_alike = value_of(chain.b).ndim == 2 and all(
        value_of(operand).ndim <= 1 for operand in chain.operands
    )
    for column_dims in (1, 2) if chain.has_matmul_axes else ():
        rows, columns = after[:-column_dims], after[-column_dims:]
        if len(rows) not in (1, 2) or not all(isinstance(size, int) for size in columns):
            continue
        keeps_rows = _same(tuple(rows), tuple(before.shape[:-1]))
        if _same(math.prod(columns), before.shape[-1]) and (keeps_rows or rows_are_alike):
            return replace(
                chain,
                rows=chain.rows if keeps_rows else tuple(sizes[: len(rows)]),
                group_size=columns[-1] if column_dims == 2 else 0,
                order=tuple(range(len(after))),
            )
    return replace(chain, final_shape=sizes)


def _permutation(node: Any, ndim: int) -> list[int] | None:
    if node.target is aten.permute.default:
        return list(node.args[1])
    if node.target not in (aten.transpose.int, aten.t.default):
        return None
    dims, (first, second) = list(range(ndim)), node.args[1:] or (0, 1)
    dims[first], dims[second] = dims[second], dims[first]
    return dims


def _spelled_out_gelu(x: Node) -> list[Node] | None:
    """Its nodes in running order, if nothing else uses `x` or any but the last of them."""

    def matches(pattern: Any, found: Any, nodes: list[Node]) -> bool:
        if not isinstance(pattern, tuple):
            is_number = isinstance(found, int | float)
            return found is x if pattern is ... else is_number and math.isclose(found, pattern)
        name, *arguments = pattern
        if not isinstance(found, Node) or found.kwargs or len(found.args) != len(arguments):
            return False
        nodes.insert(0, found)
        return getattr(found.target, "overloadpacket", None) is getattr(aten, name) and all(
            matches(*pair, nodes) for pair in zip(arguments, found.args, strict=True)
        )

    for end in (end for half in x.users for end in half.users):
        nodes: list[Node] = []
        if matches(_TANH_GELU, end, nodes):
            is_private = all(set(real_users(node)) <= set(nodes) for node in (x, *nodes[:-1]))
            return nodes if is_private else None
    return None


def _same(first: Any, second: Any) -> bool:
    return statically_known_true(sym_eq(first, second))


def _fuse(chain: Chain) -> None:
    with inserting(before=chain.end) as add:
        a, b = chain.a, chain.b
        if chain.rows:
            a = add(aten.reshape.default, a, [*chain.rows, value_of(a).shape[-1]])
        if chain.nodes[0].target is aten.linear.default:
            b = add(aten.t.default, b)
        # AOTInductor would pass an empty list as None. No step reads a spare operand.
        operands = list(chain.operands) or [a]
        epilogue = operands, " ".join(chain.steps), chain.group_size, list(chain.order)
        if chain.final_shape is not None:
            result = add(matmul_epilogue.operator, a, b, *epilogue)
            become(chain.end, aten.view.default, result, chain.final_shape)
        else:
            become(chain.end, matmul_epilogue.operator, a, b, *epilogue)
    for node in reversed(chain.nodes[:-1]):
        erase_if_unused(node)
