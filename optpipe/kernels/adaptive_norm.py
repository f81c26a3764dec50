"""Layer or RMS norm, with a residual added before it and modulation applied after it.

`x` and `branch` are [batch, tokens, width]. `gate`, `shift` and `scale` are [batch or 1, width], or
tables from which `rows`, [batch, tokens], picks for each token. They may be wider in type than `x`.
A gated branch may come as `Partials`: several widths side by side, and a bias, all to be summed.
With a `branch_weight`, it gets an RMS norm of its own before the gate. `weight_offset` is added to
both norms' weights, and `branch_scale` is a gate that is one number.
The `_fp8` kernels give the normed rows in fp8 with their scales, for a quantized layer.
"""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel, jit, launch, power_of_two_above, tl
from optpipe.kernels.quant.fp8_rows import empty_rows, quantize, store_scale, triton_can_store

MAX_WIDTH = 16384  # A row must fit in one program's registers.
COLUMNS_PER_WARP = 512

_CONSTANTS = "weight_offset", "branch_scale"
Arguments = tuple[Any, ...]
"""`_gated_reference`'s and then `_CONSTANTS`, with None for any that a kernel does not take."""


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, offset: float = 0
) -> Tensor:
    if offset and weight is not None:  # 16 bits would round a small weight away.
        exact = torch.promote_types(x.dtype, torch.float32)
        return _norm(x.to(exact), weight.to(exact) + offset, bias, eps, rms).to(x.dtype)
    weight, bias = [v if v is None or v.dtype == x.dtype else v.to(x.dtype) for v in (weight, bias)]
    if not rms:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)
    normed = functional.rms_norm(x, x.shape[-1:], weight, eps)
    return normed if bias is None else normed + bias


def _by_token(vector: Tensor, rows: Tensor | None) -> Tensor:
    return vector[:, None] if rows is None else vector[rows]


def _reference(
    x: Tensor,
    shift: Tensor | None,
    scale: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool = False,
    rows: Tensor | None = None,
) -> Tensor:
    is_wide = any(v is not None and v.dtype != x.dtype for v in (shift, scale, weight, bias))
    out = _norm(x.float() if is_wide else x, weight, bias, eps, rms)
    factor = out.new_ones(()) if scale is None else _by_token(1 + scale, rows)
    out = out * factor if shift is None else torch.addcmul(_by_token(shift, rows), out, factor)
    return out.to(x.dtype)


def _gated_add_reference(
    x: Tensor,
    branch: Tensor,
    gate: Tensor | None,
    branch_bias: Tensor | None,
    rows: Tensor | None = None,
    branch_weight: Tensor | None = None,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    branch_scale: float = 1.0,
) -> Tensor:
    if branch.shape[-1] != x.shape[-1]:
        branch = branch.unflatten(-1, (-1, x.shape[-1])).sum(-2)
    if branch_bias is not None:
        branch = branch + branch_bias
    if branch_weight is not None:
        branch = _norm(branch, branch_weight, None, eps, True, weight_offset)
    if branch_scale != 1:
        branch = branch * branch_scale
    total = x + branch if gate is None else torch.addcmul(x, _by_token(gate, rows), branch)
    return total.to(x.dtype)


def _gated_reference(
    x: Tensor,
    branch: Tensor,
    gate: Tensor | None,
    shift: Tensor | None,
    scale: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool = False,
    rows: Tensor | None = None,
    branch_bias: Tensor | None = None,
    branch_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    residual = _gated_add_reference(x, branch, gate, branch_bias, rows, branch_weight, eps)
    return residual, _reference(residual, shift, scale, weight, bias, eps, rms, rows)


def _add_reference(
    x: Tensor,
    branch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    branch_weight: Tensor | None = None,
    weight_offset: float = 0.0,
    branch_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    if branch_weight is not None:
        branch = _norm(branch, branch_weight, None, eps, True, weight_offset)
    residual = x + (branch if branch_scale == 1 else branch * branch_scale)
    return residual, _norm(residual, weight, bias, eps, rms, weight_offset)


def _sum_reference(
    x: Tensor, branch: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    return _norm(x + branch, weight, bias, eps, rms)


def _in_fp8(reference: Callable[..., Any], returns: object) -> Callable[..., tuple[Tensor, ...]]:
    """`reference`, with its last result as fp8 values and their scales."""

    def quantized(*args: Any) -> tuple[Tensor, ...]:
        result = reference(*args)
        *others, out = [result] if isinstance(result, Tensor) else result
        return *others, *quantize(out, by_length=True)

    # The operator's schema is read from it.
    vars(quantized)["__signature__"] = signature(reference).replace(return_annotation=returns)
    return quantized


def _count_partials(x: Tensor, branch: Tensor | None) -> int:
    return 1 if branch is None else max(branch.shape[-1] // x.shape[-1], 1)


def _is_readable(t: Tensor, ndim: int, width: int) -> bool:
    return t.ndim == ndim and t.shape[-1] == width and t.stride(-1) == 1 and t.dtype in FLOAT_DTYPES


def _supports(arguments: Arguments) -> bool:
    x, branch, gate, shift, scale, weight, bias, _, _, rows, *of_branch, _, _ = arguments
    if x.dtype not in FLOAT_DTYPES or x.ndim != 3 or x.shape[2] > MAX_WIDTH or x.stride(2) != 1:
        return False
    batch, tokens, width = x.shape
    if branch is not None:
        parts = (batch, tokens, _count_partials(x, branch) * width)
        if (branch.shape, branch.stride(-1), branch.dtype) != (parts, 1, x.dtype):
            return False
    if rows is not None and (rows.shape != (batch, tokens) or not rows.is_contiguous()):
        return False
    for table in (gate, shift, scale):
        if table is not None and not (
            _is_readable(table, 2, width) and (rows is not None or table.shape[0] in (1, batch))
        ):
            return False
    vectors = weight, bias, *of_branch
    return all(_is_readable(vector, 1, width) for vector in vectors if vector is not None)


@jit(do_not_specialize=["tokens"])
def _adaptive_norm_program(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    branch_bias_ptr: tl.tensor,
    branch_weight_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    tokens: int,
    x_batch_stride: int,
    x_token_stride: int,
    branch_batch_stride: int,
    branch_token_stride: int,
    gate_stride: int,
    shift_stride: int,
    scale_stride: int,
    eps: float,
    OFFSET: tl.constexpr,
    BRANCH_SCALE: tl.constexpr,
    SPLITS: tl.constexpr,
    RMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = program.to(tl.int64)
    batch = (program // tokens).to(tl.int64)
    token = (program % tokens).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    table_row = batch if rows_ptr is None else tl.load(rows_ptr + row).to(tl.int64)

    # Every load is issued before the first reduction, so that their latencies overlap.
    x = tl.load(x_ptr + batch * x_batch_stride + token * x_token_stride + column, inside, 0.0)
    x = x.to(tl.float32)
    if shift_ptr is not None:
        shift = tl.load(shift_ptr + table_row * shift_stride + column, inside, 0.0)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr + table_row * scale_stride + column, inside, 0.0)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column, inside, 0.0)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + column, inside, 0.0)
    if branch_ptr is not None:
        branch_row = branch_ptr + batch * branch_batch_stride + token * branch_token_stride
        branch = tl.load(branch_row + column, inside, 0.0).to(tl.float32)
        for part in tl.static_range(1, SPLITS):
            branch += tl.load(branch_row + part * WIDTH + column, inside, 0.0).to(tl.float32)
        if branch_bias_ptr is not None:
            branch += tl.load(branch_bias_ptr + column, inside, 0.0).to(tl.float32)
        if branch_weight_ptr is not None:
            branch_weight = tl.load(branch_weight_ptr + column, inside, 0.0).to(tl.float32)
            if OFFSET != 0:
                branch_weight += OFFSET
            branch *= tl.rsqrt(tl.sum(branch * branch) / WIDTH + eps) * branch_weight
        if BRANCH_SCALE != 1:
            branch *= BRANCH_SCALE
        if gate_ptr is not None:
            gate = tl.load(gate_ptr + table_row * gate_stride + column, inside, 0.0)
            branch *= gate.to(tl.float32)
        residual = (x + branch).to(x_ptr.dtype.element_ty)
        if residual_ptr is not None:
            tl.store(residual_ptr + row * WIDTH + column, residual, inside)
        x = residual.to(tl.float32)

    if out_ptr is not None:
        if RMS:
            variance = tl.sum(x * x) / WIDTH
        else:
            mean, mean_square = tl.split(tl.sum(tl.join(x, x * x), 0) / WIDTH)
            x = tl.where(inside, x - mean, 0.0)
            variance = mean_square - mean * mean
            if variance < mean * mean:  # Digits were lost, so this row is summed again.
                variance = tl.sum(x * x) / WIDTH
        out = x * tl.rsqrt(variance + eps)
        if weight_ptr is not None:
            out *= weight.to(tl.float32) + OFFSET if OFFSET != 0 else weight.to(tl.float32)
        if bias_ptr is not None:
            out += bias.to(tl.float32)
        if scale_ptr is not None:
            out *= 1.0 + scale.to(tl.float32)
        if shift_ptr is not None:
            out += shift.to(tl.float32)
        if out_scales_ptr is not None:  # Columns outside the row hold zeros.
            out *= store_scale(out_scales_ptr + row, tl.sqrt(tl.sum(out * out)))
        tl.store(out_ptr + row * WIDTH + column, out.to(out_ptr.dtype.element_ty), inside)


def _launch(arguments: Arguments, fp8: bool, keep_sum: bool, norm: bool) -> Any:
    x, branch, gate, shift, scale, weight, bias, eps, rms, rows = arguments[:10]
    *of_branch, offset, branch_scale = arguments[10:]
    batch, tokens, width = x.shape
    residual = x.new_empty(batch, tokens, width) if branch is not None and keep_sum else None
    unquantized = x.new_empty(batch, tokens, width) if norm and not fp8 else None
    out, out_scales = empty_rows(x.shape, x.device) if fp8 else (unquantized, None)
    block = power_of_two_above(width)
    launch(
        _adaptive_norm_program,
        (batch * tokens,),
        *(x, branch, *of_branch, rows, gate, shift, scale, weight, bias),
        *(residual, out, out_scales, tokens),
        *x.stride()[:2],
        *((0, 0) if branch is None else branch.stride()[:2]),
        *(0 if t is None or t.shape[0] == 1 else t.stride(0) for t in (gate, shift, scale)),
        eps,
        OFFSET=offset or 0.0,
        BRANCH_SCALE=1.0 if branch_scale is None else branch_scale,
        SPLITS=_count_partials(x, branch),
        RMS=bool(rms),
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // COLUMNS_PER_WARP, 1), 16),
    )
    results = [tensor for tensor in (residual, out, out_scales) if tensor is not None]
    return tuple(results) if len(results) > 1 else results[0]


def _kernel(
    name: str, reference: Callable[..., Any], fp8: bool = False, keep_sum: bool = True
) -> Kernel:
    """The one program, for a reference whose parameters are among `Arguments`."""
    own = signature(reference).parameters
    every = *signature(_gated_reference).parameters, *_CONSTANTS
    defaults, norm = (*(parameter.default for parameter in own.values()), None), "weight" in own
    arrange = itemgetter(*(list(own).index(each) if each in own else -1 for each in every))

    def supports(*args: Any) -> bool:
        can_store = not fp8 or triton_can_store(args[0])
        return can_store and _supports(arrange(args + defaults[len(args) :]))

    def launcher(*args: Any) -> Any:
        return _launch(arrange(args + defaults[len(args) :]), fp8, keep_sum, norm)

    return Kernel(name, reference, supports, launcher)


adaptive_norm = _kernel("adaptive_norm", _reference)
gated_adaptive_norm = _kernel("gated_adaptive_norm", _gated_reference)
gated_add = _kernel("gated_add", _gated_add_reference)
add_norm = _kernel("add_norm", _add_reference)
norm_of_sum = _kernel("norm_of_sum", _sum_reference, keep_sum=False)
adaptive_norm_fp8 = _kernel(
    "adaptive_norm_fp8", _in_fp8(_reference, tuple[Tensor, Tensor]), fp8=True
)
gated_adaptive_norm_fp8 = _kernel(
    "gated_adaptive_norm_fp8", _in_fp8(_gated_reference, tuple[Tensor, Tensor, Tensor]), fp8=True
)
