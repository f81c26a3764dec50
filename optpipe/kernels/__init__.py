"""The operations that families are written on, as plain PyTorch or as fused kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor
from torch.nn import functional

from optpipe.kernels import (
    adaptive_norm,
    bias_residual,
    causal_norm,
    group_norm,
    rotary,
    swiglu,
)
from optpipe.kernels.attention import (
    decode_attention,  # noqa: F401 (Triton must see every program when this is imported)
    flash_attention,
)
from optpipe.kernels.matmul import (
    fused_matmul,  # noqa: F401 (it registers an operator that cached graphs call)
    gemv,
    linear_beside,
    linear_gelu,
    persistent,
    split_k,
)
from optpipe.kernels.matmul.split_k import Partials
from optpipe.kernels.quant import (
    int4_linear,  # noqa: F401 (it registers an operator that cached graphs call)
    int8_linear,  # noqa: F401 (it registers an operator that cached graphs call)
    quantize_rows,
    scaled_matmul,  # noqa: F401 (Triton must see every program when this is imported)
)
from optpipe.kernels.quant.fp8_rows import as_rows

_tanh_gelu = partial(functional.gelu, approximate="tanh")


@dataclass(frozen=True)
class Operations:
    adaptive_norm: Callable[..., Tensor]
    gated_adaptive_norm: Callable[..., tuple[Tensor, Tensor]]
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    gated_add: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    cross_attention: Callable[..., Tensor]
    linear_beside: Callable[..., Tensor]
    linear_gelu: Callable[..., Tensor]
    linear_swiglu: Callable[..., Tensor]
    split_k_linear: Callable[..., Partials]
    rotary: Callable[..., tuple[Tensor, Tensor]]
    gemv: Callable[..., Tensor]
    swiglu: Callable[..., Tensor]
    geglu: Callable[..., Tensor]
    group_norm: Callable[..., Tensor]
    group_norm_silu: Callable[..., Tensor]
    bias_residual: Callable[..., Tensor]
    causal_norm: Callable[..., tuple[Tensor, Tensor, Tensor]]
    gelu: Callable[..., Tensor] = _tanh_gelu
    gelu_beside: Callable[..., Tensor] = quantize_rows.plain_gelu_beside
    swiglu_beside: Callable[..., Tensor] = quantize_rows.plain_swiglu_beside


_TRITON_KERNELS = (
    adaptive_norm.adaptive_norm,
    adaptive_norm.gated_adaptive_norm,
    adaptive_norm.add_norm,
    adaptive_norm.gated_add,
    flash_attention.attention,
    flash_attention.cross_attention,
    rotary.rotary,
    gemv.gemv,
    swiglu.swiglu,
    swiglu.geglu,
    group_norm.group_norm,
    group_norm.group_norm_silu,
    bias_residual.bias_residual,
    causal_norm.causal_norm,
)

PLAIN = Operations(
    linear_beside=linear_beside.reference,
    linear_gelu=linear_gelu.reference,
    linear_swiglu=persistent.swiglu_reference,
    split_k_linear=split_k.reference,
    **{kernel.name: kernel.reference for kernel in _TRITON_KERNELS},
)
FUSED = Operations(
    linear_beside=linear_beside.linear_beside,
    linear_gelu=linear_gelu.linear_gelu,
    linear_swiglu=persistent.linear_swiglu,
    split_k_linear=split_k.split_k_linear,
    **{kernel.name: kernel for kernel in _TRITON_KERNELS},
)
FP8 = replace(
    FUSED,
    adaptive_norm=as_rows(adaptive_norm.adaptive_norm_fp8),
    gated_adaptive_norm=as_rows(adaptive_norm.gated_adaptive_norm_fp8),
    gelu=as_rows(quantize_rows.gelu_fp8),
    gelu_beside=as_rows(quantize_rows.gelu_beside_fp8),
    swiglu=as_rows(quantize_rows.swiglu_fp8),
    swiglu_beside=as_rows(quantize_rows.swiglu_beside_fp8),
)
"""For results that only quantized layers read: these give `Fp8Rows` in place of a tensor."""
