"""Questions and edits that several passes share.

Passes change a node that the graph returns only with `become`, so output names stay valid.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from optpipe.kernels.dispatch import why_no_triton
from optpipe.runtime.compat import (
    HigherOrderOperator,
    OpOverload,
    enable_python_dispatcher,
    tree_leaves,
)

aten = torch.ops.aten

MIN_ELEMENTS = 2**23
"""Of a result, outside CUDA graphs. The graph launches our kernels through Python."""

MATMULS = (
    *(aten.linear.default, aten.addmm.default),
    *(aten.matmul.default, aten.mm.default, aten.bmm.default),
)
_LIBRARY_CALLS = (*MATMULS, aten.conv2d.default, aten.scaled_dot_product_attention.default)
# These can return their argument's memory, though their schemas do not say so.
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.type_as.default, aten.dropout.default)


def value_of(argument: Any) -> Any:
    """The fake tensor or symbol that a node yields. Any other argument is its own value."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether strides and offsets are equal for every allowed shape. It adds no guard."""
    layouts = [(*tensor.stride(), tensor.storage_offset()) for tensor in (first, second)]
    return statically_known_true(sym_eq(*layouts))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    if isinstance(node.target, OpOverload):
        return node.target.is_view or node.target in _UNDECLARED_VIEWS
    return False


def is_returned(node: Node) -> bool:
    """Whether the caller may get this node's memory, and so could write to it."""
    return any(
        user.op == "output"
        or isinstance(user.target, HigherOrderOperator)
        or (is_view(user) and is_returned(user))
        for user in node.users
    )


def takes_a_kernel(node: Node, replayed: bool) -> bool:
    value = value_of(node)
    is_long = replayed or statically_known_true(value.numel() >= MIN_ELEMENTS)
    return is_long and why_no_triton(value.device) is None


def is_opaque(node: Node) -> bool:
    """Whether Inductor calls it, and so can fuse nothing into it."""
    return node.target in _LIBRARY_CALLS or getattr(node.target, "namespace", None) == "optpipe"


def is_stored_anyway(node: Node) -> bool:
    return any(
        user.op == "output" or is_opaque(user) or (is_view(user) and is_stored_anyway(user))
        for user in node.users
    )


def become(node: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Compute the same value in another way, under the same name."""
    node.target, node.args, node.kwargs = target, args, kwargs


def is_metadata_check(node: Node) -> bool:
    """Export puts one before each cast. It restates what tracing has already established."""
    return node.target is aten._assert_tensor_metadata.default


def real_users(node: Node) -> list[Node]:
    return [user for user in node.users if not is_metadata_check(user)]


def retrace(node: Any, values: dict[Node, Any]) -> Any:
    """What `node` yields if those of its arguments in `values` change. Call it in `inserting`."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda n: values.get(n, value_of(n)))
    return node.target(*args, **kwargs)


@contextmanager
def inserting(before: Node) -> Iterator[Callable[..., Node]]:
    """Yields a function that adds a call to the graph, and works out what the call yields."""

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = before.graph.call_function(target, args, kwargs)
        node.meta = before.meta | {"val": retrace(node, {})}
        node.meta.pop("tensor_meta", None)
        return node

    mode = tree_leaves(value_of(before))[0].fake_mode
    no_guards = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, no_guards, enable_python_dispatcher(), before.graph.inserting_before(before):
        yield add


def erase_if_unused(node: Node) -> bool:
    if real_users(node):
        return False
    for unused in (*node.users, node):
        node.graph.erase_node(unused)
    return True


def replace(node: Node, substitute: Node) -> None:
    """Use `substitute` instead. A caller still gets memory of its own."""
    if is_returned(node):
        become(node, aten.clone.default, substitute)
    else:
        node.replace_all_uses_with(substitute)
        node.graph.erase_node(node)
