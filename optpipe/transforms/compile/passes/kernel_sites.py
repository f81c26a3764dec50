"""Where one of our kernels may take the place of code that Inductor would write."""

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from optpipe.kernels.dispatch import why_no_triton
from optpipe.transforms.compile.passes.nodes import aten, is_view, value_of

MIN_ELEMENTS = 2**23
"""Of a result, outside CUDA graphs. The graph launches our kernels through Python."""

MATMULS = (
    *(aten.linear.default, aten.addmm.default),
    *(aten.matmul.default, aten.mm.default, aten.bmm.default),
)
_LIBRARY_CALLS = (*MATMULS, aten.conv2d.default, aten.scaled_dot_product_attention.default)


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
