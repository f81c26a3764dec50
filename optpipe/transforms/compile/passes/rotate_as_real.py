"""Write a product of complex numbers, as in rotary positions, with real ones.

Inductor writes no code for complex tensors, so their product is a kernel of its own, between two
casts. As real arithmetic it fuses into the norm before it.
"""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from optpipe.transforms.compile.passes.nodes import (
    aten,
    become,
    erase_if_unused,
    inserting,
    value_of,
)


def run(program: ExportedProgram) -> int:
    results = program.graph.find_nodes(op="call_function", target=aten.view_as_real.default)
    return sum(map(_rewrite, results))


def _rewrite(result: Node) -> bool:
    """(a + bi)(c + di) is the pair [a, b] · c + [b, a] · [-d, d]."""
    (product,) = result.all_input_nodes
    factors = product.all_input_nodes
    if product.target is not aten.mul.Tensor or len(factors) != 2:
        return False
    if not all(_is_plain_complex(value_of(factor)) for factor in factors):
        return False
    values, angles = sorted(factors, key=lambda f: f.target is not aten.view_as_complex.default)
    with inserting(before=result) as add:

        def as_pairs(factor: Node) -> Node:
            is_view = factor.target is aten.view_as_complex.default
            return factor.all_input_nodes[0] if is_view else add(aten.view_as_real.default, factor)

        pairs, turns = as_pairs(values), as_pairs(angles)
        cos, sin = (add(aten.slice.Tensor, turns, -1, n, n + 1) for n in (0, 1))
        like = {"dtype": value_of(result).dtype, "device": value_of(result).device}
        signs = add(aten.arange.start_step, -1, 2, 2, **like)
        swapped = add(aten.flip.default, pairs, [-1])
        across = add(aten.mul.Tensor, swapped, add(aten.mul.Tensor, sin, signs))
        rotated = add(aten.add.Tensor, add(aten.mul.Tensor, pairs, cos), across)
    become(result, aten.alias.default, rotated)
    for node in (product, *(factor for factor in factors if factor.op != "placeholder")):
        erase_if_unused(node)
    return True


def _is_plain_complex(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_complex() and not value.is_conj()
