"""Adaptive layer norm, alone or after a gated residual.

`x` and `branch` are [batch, tokens, width]; `gate`, `shift` and `scale` are [batch, width].
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel, jit, launch, power_of_two_above, tl

MAX_WIDTH = 16384  # A row must fit in one program's registers.
COLUMNS_PER_WARP = 512


def _reference(
    x: Tensor, shift: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    normed = functional.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return torch.addcmul(shift[:, None], normed, 1 + scale[:, None])


def _gated_reference(
    x: Tensor,
    branch: Tensor,
    gate: Tensor,
    shift: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    residual = torch.addcmul(x, gate[:, None], branch)
    return residual, _reference(residual, shift, scale, weight, bias, eps)


def _supports(
    x: Tensor, shift: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> bool:
    given = [tensor for tensor in (x, shift, scale, weight, bias) if tensor is not None]
    return (
        x.dtype in FLOAT_DTYPES
        and x.ndim == 3
        and x.shape[2] <= MAX_WIDTH
        and shift.shape == scale.shape == (x.shape[0], x.shape[2])
        and all(tensor.stride(-1) == 1 and tensor.dtype == x.dtype for tensor in given)
    )


def _gated_supports(x: Tensor, branch: Tensor, gate: Tensor, shift: Tensor, *rest: Any) -> bool:
    return (
        _supports(x, shift, *rest)
        and (branch.shape, gate.shape) == (x.shape, shift.shape)
        and branch.stride(-1) == gate.stride(-1) == 1
        and branch.dtype == gate.dtype == x.dtype
    )


@jit
def _adaptive_norm_program(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    x_batch_stride: int,
    x_token_stride: int,
    branch_batch_stride: int,
    branch_token_stride: int,
    gate_stride: int,
    shift_stride: int,
    scale_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = program.to(tl.int64)
    batch = (program // tokens).to(tl.int64)
    token = (program % tokens).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH

    # Every load is issued before the first reduction, so that their latencies overlap.
    x = tl.load(x_ptr + batch * x_batch_stride + token * x_token_stride + column, inside, 0.0)
    shift = tl.load(shift_ptr + batch * shift_stride + column, inside, 0.0)
    scale = tl.load(scale_ptr + batch * scale_stride + column, inside, 0.0)
    x = x.to(tl.float32)
    if branch_ptr is not None:
        branch_row = branch_ptr + batch * branch_batch_stride + token * branch_token_stride
        branch = tl.load(branch_row + column, inside, 0.0).to(tl.float32)
        gate = tl.load(gate_ptr + batch * gate_stride + column, inside, 0.0).to(tl.float32)
        residual = (x + gate * branch).to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + row * WIDTH + column, residual, inside)
        x = residual.to(tl.float32)

    # Centre first: mean(x²) - mean(x)² cancels badly in rows with a large mean.
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    if weight_ptr is not None:
        normed *= tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
    if bias_ptr is not None:
        normed += tl.load(bias_ptr + column, inside, 0.0).to(tl.float32)
    out = normed * (1.0 + scale.to(tl.float32)) + shift.to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, out.to(out_ptr.dtype.element_ty), inside)


def _gated_launch(
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    shift: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor | None, Tensor]:
    batch, tokens, width = x.shape
    residual = None if branch is None else x.new_empty(x.shape)
    out = x.new_empty(x.shape)
    block = power_of_two_above(width)
    launch(
        _adaptive_norm_program,
        (batch * tokens,),
        *(x, branch, gate, shift, scale, weight, bias, residual, out),
        tokens,
        *x.stride()[:2],
        *((0, 0) if branch is None else branch.stride()[:2]),
        *(0 if gate is None else gate.stride(0), shift.stride(0), scale.stride(0)),
        eps,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // COLUMNS_PER_WARP, 1), 16),
    )
    return residual, out


def _launch(x: Tensor, *rest: Any) -> Tensor:
    return _gated_launch(x, None, None, *rest)[1]


adaptive_norm = Kernel("adaptive_norm", _reference, _supports, _launch)
gated_adaptive_norm = Kernel(
    "gated_adaptive_norm", _gated_reference, _gated_supports, _gated_launch
)
