"""Matmuls whose input or result is part of a larger tensor, without the copy that joins them."""

import torch
from torch import Tensor
from torch.nn import functional


def reference(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(torch.cat([left, right], -1), weight, bias)


def linear_beside(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        return reference(left, right, weight, bias)
    split = left.shape[-1]
    out = functional.linear(right.flatten(0, -2), weight[:, split:], bias)
    return out.addmm_(left.flatten(0, -2), weight[:, :split].t()).unflatten(0, left.shape[:-1])


def linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """`out` is [batch, tokens, width], with gaps between its batches."""
    for rows, place in zip(x, out, strict=True):
        if bias is None:
            torch.mm(rows, weight.t(), out=place)
        else:
            torch.addmm(bias, rows, weight.t(), out=place)
