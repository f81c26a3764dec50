"""A linear layer and its tanh GELU. The activation is applied as the product is stored."""

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import or_else
from optpipe.kernels.matmul import persistent


def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.itemsize == 2 and persistent.suits(x, weight):
        return or_else("GELU matmul", persistent.launch_gelu, _by_cublas, x, weight, bias)
    return _by_cublas(x, weight, bias)


def _by_cublas(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Off CUDA this operator computes the erf form of GELU, which is another function.
    if not x.is_cuda or bias is None or torch.compiler.is_compiling():
        return reference(x, weight, bias)
    out = torch._addmm_activation(bias, x.flatten(0, -2), weight.t(), use_gelu=True)
    return out.unflatten(0, x.shape[:-1])
