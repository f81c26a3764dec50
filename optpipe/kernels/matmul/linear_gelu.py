"""A linear layer and its tanh GELU. cuBLAS applies the activation as it stores the product."""

import torch
from torch import Tensor
from torch.nn import functional


def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Off CUDA this operator computes the erf form of GELU, which is another function.
    if not x.is_cuda or bias is None or torch.compiler.is_compiling():
        return reference(x, weight, bias)
    out = torch._addmm_activation(bias, x.flatten(0, -2), weight.t(), use_gelu=True)
    return out.unflatten(0, x.shape[:-1])
