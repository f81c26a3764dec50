"""The operations that families are written on, as plain PyTorch or as fused kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor
from torch.nn import functional

from optpipe.kernels import adaptive_norm as norms
from optpipe.kernels import bias_residual, causal_norm, rotary
from optpipe.kernels import group_norm as group_norms
from optpipe.kernels import swiglu as gates
from optpipe.kernels.attention import (
    decode_attention,  # noqa: F401 (Triton must see every program when this is imported)
    flash_attention,
    fp8_attention,  # noqa: F401 (Triton must see every program when this is imported)
)
from optpipe.kernels.dispatch import Kernel
from optpipe.kernels.experts import (
    expert_matmul,  # noqa: F401 (it registers an operator that cached graphs call)
    routing,  # noqa: F401 (Triton must see every program when this is imported)
)
from optpipe.kernels.matmul import (
    fused_matmul,  # noqa: F401 (it registers an operator that cached graphs call)
    gemv,
    library,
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
    adaptive_norm: Callable[..., Tensor] = norms.adaptive_norm
    gated_adaptive_norm: Callable[..., tuple[Tensor, Tensor]] = norms.gated_adaptive_norm
    add_norm: Callable[..., tuple[Tensor, Tensor]] = norms.add_norm
    gated_add: Callable[..., Tensor] = norms.gated_add
    attention: Callable[..., Tensor] = flash_attention.attention
    cross_attention: Callable[..., Tensor] = flash_attention.cross_attention
    linear_beside: Callable[..., Tensor] = library.linear_beside
    linear_gelu: Callable[..., Tensor] = library.linear_gelu
    linear_swiglu: Callable[..., Tensor] = persistent.linear_swiglu
    split_k_linear: Callable[..., Partials] = split_k.split_k_linear
    rotary: Callable[..., tuple[Tensor, Tensor]] = rotary.rotary
    gemv: Callable[..., Tensor] = gemv.gemv
    swiglu: Callable[..., Tensor] = gates.swiglu
    geglu: Callable[..., Tensor] = gates.geglu
    tanh_geglu: Callable[..., Tensor] = gates.tanh_geglu
    group_norm: Callable[..., Tensor] = group_norms.group_norm
    group_norm_silu: Callable[..., Tensor] = group_norms.group_norm_silu
    bias_residual: Callable[..., Tensor] = bias_residual.bias_residual
    causal_norm: Callable[..., tuple[Tensor, Tensor, Tensor]] = causal_norm.causal_norm
    gelu: Callable[..., Tensor] = _tanh_gelu
    gelu_beside: Callable[..., Tensor] = quantize_rows.plain_gelu_beside
    swiglu_beside: Callable[..., Tensor] = quantize_rows.plain_swiglu_beside


FUSED = Operations()
PLAIN = Operations(
    linear_beside=library.beside_reference,
    linear_gelu=library.gelu_reference,
    linear_swiglu=persistent.swiglu_reference,
    split_k_linear=split_k.reference,
    **{name: kernel.reference for name, kernel in vars(FUSED).items() if type(kernel) is Kernel},
)
FP8 = replace(
    FUSED,
    adaptive_norm=as_rows(norms.adaptive_norm_fp8),
    gated_adaptive_norm=as_rows(norms.gated_adaptive_norm_fp8),
    gelu=as_rows(quantize_rows.gelu_fp8),
    gelu_beside=as_rows(quantize_rows.gelu_beside_fp8),
    swiglu=as_rows(quantize_rows.swiglu_fp8),
    swiglu_beside=as_rows(quantize_rows.swiglu_beside_fp8),
)
"""For results that only quantized layers read: these give `Fp8Rows` in place of a tensor."""
