"""Each token times the matrices of its chosen experts, of which no other is read.

`weight` is [experts, outputs, inputs]: floats, or the `weight_q` of int8 or int4 with its `scales`.
`chosen` is [tokens, top k]. A number past the last expert, which routers give a share of 0, counts
as the last.

- Into the experts, `x` is [tokens, inputs], and the result [tokens, top k, outputs]. With
  `swiglu`, the outputs' halves are gate and up, and the result is SiLU(gate) · up.
- Out of them, `x` is [tokens, top k, inputs], and the result [tokens, outputs]: the sum weighted by
  `shares`, in a fixed order.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel
from optpipe.kernels.experts import gemv, grouped
from optpipe.kernels.first_use import checked_on_first_use
from optpipe.kernels.quant import int4_linear, int8_linear

_QUANTIZED = {torch.int8: int8_linear.reference, torch.int16: int4_linear.reference}


def reference(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    chosen: Tensor,
    shares: Tensor | None,
    swiglu: bool,
) -> Tensor:
    chosen = chosen.clamp(0, len(weight) - 1)
    out = x.new_empty(*chosen.shape, weight.shape[1])
    for expert in chosen.unique().tolist():
        token, slot = torch.where(chosen == expert)
        rows = x[token] if shares is None else x[token, slot]
        if scales is None:
            out[token, slot] = functional.linear(rows, weight[expert])
        else:
            out[token, slot] = _QUANTIZED[weight.dtype](rows, weight[expert], scales[expert], None)
    if swiglu:
        gate, up = out.chunk(2, dim=-1)
        return functional.silu(gate) * up
    return out if shares is None else (out * shares[..., None]).sum(1).to(x.dtype)


def _fake(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    chosen: Tensor,
    shares: Tensor | None,
    swiglu: bool,
) -> Tensor:
    rows = chosen.shape if shares is None else chosen.shape[:1]
    return x.new_empty(*rows, weight.shape[1] // (1 + swiglu))


def _supports(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    chosen: Tensor,
    shares: Tensor | None,
    swiglu: bool,
) -> bool:
    depth = weight.shape[2] * (4 if weight.dtype == torch.int16 else 1)
    if scales is None:
        readable = weight.dtype == x.dtype and (weight.is_contiguous() or weight.mT.is_contiguous())
    else:
        readable = weight.is_contiguous() and scales.is_contiguous()
    return (
        readable
        and x.dtype in FLOAT_DTYPES
        and (x.is_cuda or x.dtype != torch.bfloat16)  # Triton's interpreter gets that wrong.
        and chosen.ndim == 2
        and chosen.numel() > 0
        and x.shape == (*(chosen.shape[:1] if shares is None else chosen.shape), depth)
        and (shares is None or shares.shape == chosen.shape)
        and all(each is None or each.device == x.device for each in (weight, chosen, shares))
    )


def plan(x: Tensor, weight: Tensor, chosen: Tensor) -> partial[Tensor]:
    """GEMVs read an expert once for each token, and so suit tokens that seldom share one."""
    (tokens, top_k), each = chosen.shape, chosen.numel() / len(weight)
    if (tokens == 1 or each <= 0.5) and top_k <= gemv.MAX_SLOTS and weight.is_contiguous():
        return partial(gemv.by_choice, gemv.TILINGS.get(weight.dtype, gemv.FLOAT_TILING))
    if x.dtype == torch.float32:
        return partial(grouped.by_expert, grouped.FLOAT32_TILING)
    fitting = (tiling for tiling in grouped.TILINGS if each <= tiling.rows)
    return partial(grouped.by_expert, next(fitting, grouped.TILINGS[-1]))


def _launch(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    chosen: Tensor,
    shares: Tensor | None,
    swiglu: bool,
) -> Tensor:
    chosen, shares = chosen.long().contiguous(), None if shares is None else shares.contiguous()
    return plan(x, weight, chosen)(x.contiguous(), weight, scales, chosen, shares, swiglu)


def _program_of(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    chosen: Tensor,
    shares: Tensor | None,
    swiglu: bool,
) -> Hashable:
    stack = weight.dtype, weight.shape, weight.stride()
    return plan(x, weight, chosen).args, stack, chosen.shape[1], shares is None, swiglu


expert_matmul = checked_on_first_use(
    Kernel("expert_matmul", reference, _supports, _launch, fake=_fake), _program_of
)
