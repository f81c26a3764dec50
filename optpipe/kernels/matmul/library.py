"""cuBLAS's matmuls, called so as to spare a pass: a GELU, or the copy that joins two tensors."""

import torch
from torch import Tensor
from torch.nn import functional


def gelu_reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Off CUDA this operator computes the erf form of GELU, which is another function.
    if not x.is_cuda or bias is None or torch.compiler.is_compiling():
        return gelu_reference(x, weight, bias)
    out = torch._addmm_activation(bias, x.flatten(0, -2), weight.t(), use_gelu=True)
    return out.unflatten(0, x.shape[:-1])


def beside_reference(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(torch.cat([left, right], -1), weight, bias)


def linear_beside(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        return beside_reference(left, right, weight, bias)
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
