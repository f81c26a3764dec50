"""Fuse a residual sum with the layer norm or RMS norm that follows it."""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from optpipe.kernels.adaptive_norm import MAX_WIDTH, add_norm, norm_of_sum
from optpipe.kernels.dispatch import FLOAT_DTYPES
from optpipe.transforms.compile.passes.nodes import (
    aten,
    become,
    erase_if_unused,
    inserting,
    is_opaque,
    is_stored_anyway,
    is_view,
    real_users,
    same_layout,
    takes_a_kernel,
    value_of,
)

_NORMS = (aten.layer_norm.default, aten.rms_norm.default)


def run(program: ExportedProgram, replayed: bool) -> int:
    fused = 0
    for norm in [node for node in program.graph.nodes if node.target in _NORMS]:
        if _is_fusable(norm) and takes_a_kernel(norm, replayed) and is_stored_anyway(norm):
            _fuse(norm)
            fused += 1
    return fused


def _arguments(norm: Any) -> dict[str, Any]:
    schema = norm.target._schema.arguments
    given = dict(zip((argument.name for argument in schema), norm.args, strict=False))
    return {argument.name: argument.default_value for argument in schema} | given | norm.kwargs


def _is_fusable(norm: Node) -> bool:
    arguments = _arguments(norm)
    total, value = arguments["input"], value_of(norm)
    if total.target is not aten.add.Tensor or total.kwargs or len(total.all_input_nodes) != 2:
        return False
    vectors = [vector for name in ("weight", "bias") if (vector := arguments.get(name))]
    return (
        value.dtype in FLOAT_DTYPES
        and value.ndim in (2, 3)
        and len(arguments["normalized_shape"]) == 1
        and statically_known_true(value.shape[-1] <= MAX_WIDTH)
        and all(_is_like(value_of(node), value) for node in (total, *total.args))
        # The kernel takes the place of the sum, where these must exist already.
        and all(vector < total and value_of(vector).dtype == value.dtype for vector in vectors)
        and any(map(_is_from_a_library, total.args))
    )


def _is_like(found: Any, value: torch.Tensor) -> bool:
    return (
        isinstance(found, torch.Tensor)
        and (found.dtype, found.ndim) == (value.dtype, value.ndim)
        and statically_known_true(sym_eq(found.shape, value.shape))
        and same_layout(found, value)
    )


def _is_from_a_library(node: Node) -> bool:
    """Otherwise Inductor can compute it inside the norm's kernel. Dropout leaves a clone."""
    if is_view(node) or node.target is aten.clone.default:
        return _is_from_a_library(node.all_input_nodes[0])
    return is_opaque(node)


def _fuse(norm: Node) -> None:
    arguments = _arguments(norm)
    total, eps = arguments["input"], arguments["eps"]
    if eps is None:
        eps = torch.finfo(torch.float32).eps
    is_rms, is_flat = norm.target is aten.rms_norm.default, value_of(norm).ndim == 2
    with inserting(before=total) as add:
        terms = [add(aten.unsqueeze.default, term, 0) if is_flat else term for term in total.args]
        options = arguments["weight"], arguments.get("bias"), eps, is_rms
        if real_users(total) == [norm]:
            results = {norm: add(norm_of_sum.operator, *terms, *options)}
        else:
            both = add(add_norm.operator, *terms, *options)
            results = {total: add(operator.getitem, both, 0), norm: add(operator.getitem, both, 1)}
    for node, result in results.items():
        become(node, *((aten.squeeze.dim, result, 0) if is_flat else (aten.alias.default, result)))
    erase_if_unused(total)
