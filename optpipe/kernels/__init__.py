"""The operations that families are written on, as plain PyTorch or as fused kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from optpipe.kernels import (
    adaptive_norm,
    attention,
    bias_residual,
    group_norm,
    linear_gelu,
    matmul,  # noqa: F401 (it registers an operator that cached graphs call)
    rotary,
    swiglu,
)


@dataclass(frozen=True)
class Operations:
    adaptive_norm: Callable[..., Tensor]
    gated_adaptive_norm: Callable[..., tuple[Tensor, Tensor]]
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    attention: Callable[..., Tensor]
    linear_gelu: Callable[..., Tensor]
    norm_rotary: Callable[..., tuple[Tensor, Tensor]]
    swiglu: Callable[..., Tensor]
    group_norm_silu: Callable[..., Tensor]
    bias_residual: Callable[..., Tensor]


_TRITON_KERNELS = (
    adaptive_norm.adaptive_norm,
    adaptive_norm.gated_adaptive_norm,
    adaptive_norm.add_norm,
    attention.attention,
    rotary.norm_rotary,
    swiglu.swiglu,
    group_norm.group_norm_silu,
    bias_residual.bias_residual,
)

PLAIN = Operations(
    linear_gelu=linear_gelu.reference,
    **{kernel.name: kernel.reference for kernel in _TRITON_KERNELS},
)
FUSED = Operations(
    linear_gelu=linear_gelu.linear_gelu, **{kernel.name: kernel for kernel in _TRITON_KERNELS}
)
