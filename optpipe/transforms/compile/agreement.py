"""Whether a graph's result is the eager model's, but for rounding."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from optpipe.runtime.compat import tree_leaves
from optpipe.transforms.compile import trees

_ROUNDING = {torch.float16: 0.03, torch.int8: 0.03, torch.bfloat16: 0.15, torch.float8_e4m3fn: 0.15}
_FLOAT32, _TF32 = 1e-4, 0.003
_CHUNK = 2**22  # Logits can take gigabytes in float64.


def rounding_of(graph: fx.Graph) -> float:
    """The relative error that its coarsest type can cause, whatever the type of its result."""
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    errors = (
        _ROUNDING.get(value.dtype, _FLOAT32 if value.is_cpu else _TF32)
        for value in values
        if isinstance(value, Tensor)
    )
    return max(errors, default=_FLOAT32)


def results_agree(
    actual: Any, expected: Any, rounding: float, inputs: Sequence[Tensor] = ()
) -> bool:
    """The error is measured against a result's distance from the nearest of `inputs`, or from 0."""
    ours, theirs = trees.Splitter(results=True), trees.Splitter(results=True)
    return ours.split(actual) == theirs.split(expected) and all(
        _is_close(*pair, rounding, inputs)
        for pair in zip(ours.tensors, theirs.tensors, strict=True)
    )


def _is_close(actual: Tensor, expected: Tensor, rounding: float, inputs: Sequence[Tensor]) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if actual.is_complex():
        actual, expected = (torch.view_as_real(t.resolve_conj()) for t in (actual, expected))
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    if any(
        (theirs.isfinite() & ~ours.isfinite()).any() for ours, theirs in _chunks(actual, expected)
    ):
        return False
    size = _distance(expected, expected.new_zeros(()).expand_as(expected))
    alike = (t for t in inputs if t.shape == expected.shape and t.is_floating_point())
    change = min((_distance(expected, tensor) for tensor in alike), default=size)
    own_rounding = 2 * torch.finfo(expected.dtype).eps * size
    return _distance(actual, expected) <= max(rounding * min(change, size), own_rounding)


def _distance(first: Tensor, second: Tensor) -> float:
    total = 0.0
    for one, other in _chunks(first, second):
        total += float((one.nan_to_num(0, 0, 0) - other.nan_to_num(0, 0, 0)).square().sum())
    return math.sqrt(total)


def _chunks(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for one, other in zip(*(t.flatten().split(_CHUNK) for t in (first, second)), strict=True):
        yield one.double(), other.double()
