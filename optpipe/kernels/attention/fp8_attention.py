"""Unmasked self-attention with both matmuls in e4m3, on what `fp8_heads` makes of q, k and v.

It differs from a 16-bit flash loop in two ways, neither of which adds work for each score:

- Tensor cores keep only about 14 bits of an fp8 matmul's running sum, and would drop a late key's
  share altogether. So each tile of keys is summed from zero, and added to a float32 total.
- A tile's weights are taken relative to its own greatest, not to the greatest so far. Or else a
  few strong keys would flush thousands of weak ones to zero.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optpipe.kernels.attention import flash_attention
from optpipe.kernels.attention.fp8_heads import (
    TILE,
    as_operand,
    columns_for,
    launch_quantize,
    quantize,
)
from optpipe.kernels.autotune import Autotuner, Candidate, per_layout
from optpipe.kernels.dispatch import (
    blocks_needed,
    jit,
    launch,
    or_else,
    shared_memory,
    tl,
    why_no_triton,
)
from optpipe.kernels.quant.fp8_rows import FP8, has_fp8
from optpipe.kernels.rotary import RotaryOptions, rotary

# Scores are in powers of two.
TOP_WEIGHT = 8.0  # A tile's greatest. e4m3 holds it exactly, and 17 powers below.
MAX_DROP = 24.0  # How far below the peak so far a tile's weights are still scaled up.
MAX_FACTOR = 0.25  # Of raw scores. Beyond it they would round by whole powers, and overflow.


class Tiling(NamedTuple):
    queries: int
    warps: int
    stages: int
    deferred: bool = False
    """Add a tile's values while the next tile's scores are in hand. It takes more registers."""
    registers: int | None = None
    """At most, so that more programs share a multiprocessor."""

    def shared_bytes(self, columns: int) -> int:
        return (self.queries + 2 * self.stages * TILE) * columns + 1024


TILINGS = (
    Tiling(64, warps=4, stages=2),  # It fits Ada's shared memory.
    Tiling(64, warps=4, stages=2, registers=168),
    Tiling(64, warps=4, stages=3),
    Tiling(64, warps=4, stages=3, deferred=True),
)


def why_not_on(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if not has_fp8(device):
        return "fp8 attention needs an NVIDIA GPU of compute capability 8.9 or newer"
    return why_no_triton(device)


def _log2_scale(head_size: int) -> float:
    return math.log2(math.e) / math.sqrt(head_size)


def reference(query: Tensor, key: Tensor, value: Tensor, *rotation: Any) -> Tensor:
    """The same roundings to e4m3, with every sum in float32."""
    _, tokens, _, head_size = query.shape
    (q, k, v), (q_scales, k_scales, v_scales) = quantize(query, key, value, *rotation)
    q = q.float().flatten(2, 3)
    q_scales = q_scales.repeat_interleave(TILE, 2)[..., None] * _log2_scale(head_size)
    peak = torch.full_like(q_scales, -math.inf)
    mixed, total = torch.zeros_like(q), torch.zeros_like(peak)
    for tile, first in enumerate(range(0, tokens, TILE)):
        keys, values = (x[:, :, tile, : tokens - first].float() for x in (k, v))
        k_scale, v_scale = (x[:, :, tile, None, None] for x in (k_scales, v_scales))
        score = q @ keys.mT * (q_scales * k_scale).clamp_max(MAX_FACTOR)
        top = score.amax(-1, keepdim=True).maximum(peak - MAX_DROP)
        weight = (score - top + TOP_WEIGHT).exp2()
        earlier, peak = peak, peak.maximum(top)
        shrink, share = (earlier - peak).exp2(), (top - peak).exp2()
        mixed = mixed * shrink + weight.to(FP8).float() @ values * (share * v_scale)
        total = total * shrink + weight.sum(-1, keepdim=True) * share
    largest = torch.finfo(query.dtype).max
    out = (mixed / total)[:, :, :tokens, :head_size].clamp(-largest, largest)
    return out.to(query.dtype).transpose(1, 2).flatten(2)


@jit
def _attend_to_tiles(
    state: tl.tuple,
    inputs: tl.tuple,
    limits: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    real_keys: tl.tensor,
    DEFERRED: tl.constexpr,
) -> tl.tuple:
    """`total` is in units of 2 ** `level`, and `mixed` in those of `unit` too."""
    mixed, total, peak, level, unit = state
    query, query_scale, keys, values, key_scale_ptr, value_scale_ptr = inputs
    top_weight, max_drop, max_factor = limits
    TILE: tl.constexpr = keys.block_shape[0]
    COLUMNS: tl.constexpr = keys.block_shape[1]
    added, rescale = tl.zeros_like(mixed), tl.full(total.shape, 1.0, tl.float32)
    key_scale = tl.load(key_scale_ptr + start)
    for tile in range(start, stop):
        factor = tl.minimum(query_scale * key_scale, max_factor)
        # A tile ahead, or it would come through shared memory, behind a barrier. v's follow k's.
        key_scale, new_unit = tl.load(key_scale_ptr + tile + 1), tl.load(value_scale_ptr + tile)
        score = tl.dot(query, keys.load([tile * TILE, 0]).T)
        if DEFERRED:
            mixed = tl.fma(mixed, rescale[:, None], added)
        if real_keys is not None:
            score = tl.where(tl.arange(0, TILE)[None, :] < real_keys, score, float("-inf"))
        top = tl.maximum(tl.max(score, 1) * factor, peak - max_drop)
        new_level = top - top_weight
        weight = tl.exp2(score * factor - new_level[:, None])
        shrink = tl.exp2(level - new_level)
        total = total * shrink + tl.sum(weight, 1)
        rescale = shrink * (unit / new_unit)
        peak, level, unit = tl.maximum(peak, top), new_level, new_unit
        added = tl.dot(as_operand(weight.to(tl.float8e4nv)), values.load([tile * COLUMNS, 0]).T)
        if not DEFERRED:
            mixed = tl.fma(mixed, rescale[:, None], added)
    if DEFERRED:
        mixed = tl.fma(mixed, rescale[:, None], added)
    return mixed, total, peak, level, unit


@jit(do_not_specialize=["tokens", "all_tiles"])
def _fp8_attention_program(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    all_tiles: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LOG2_SCALE: tl.constexpr,
    LARGEST: tl.constexpr,
    DEFERRED: tl.constexpr,
    TOP_WEIGHT: tl.constexpr,
    MAX_DROP: tl.constexpr,
    MAX_FACTOR: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = queries.block_shape[0]
    TILE: tl.constexpr = keys.block_shape[0]
    COLUMNS: tl.constexpr = keys.block_shape[1]
    programs, tiles = tl.cdiv(tokens, QUERIES), tl.cdiv(tokens, TILE)
    head, first_row = tl.program_id(0) // programs, tl.program_id(0) % programs * QUERIES
    first = head * tiles
    query = queries.load([first * TILE + first_row, 0])
    query_scale = tl.load(scale_ptr + first + first_row // TILE) * LOG2_SCALE
    inputs = query, query_scale, keys, values, scale_ptr + all_tiles, scale_ptr + 2 * all_tiles

    mixed, total = tl.zeros((QUERIES, COLUMNS), tl.float32), tl.zeros((QUERIES,), tl.float32)
    lowest = tl.full((QUERIES,), float("-inf"), tl.float32)
    state = mixed, total, lowest, lowest, tl.full((), 1.0, tl.float32)
    ragged, limits = first + tokens // TILE, (TOP_WEIGHT, MAX_DROP, MAX_FACTOR)
    state = _attend_to_tiles(state, inputs, limits, first, ragged, None, DEFERRED)
    state = _attend_to_tiles(state, inputs, limits, ragged, first + tiles, tokens % TILE, False)
    mixed, total, _, _, unit = state

    # Weights that were rounded up could take float16's largest value to infinity.
    out = tl.clamp(mixed * (unit / total)[:, None], -LARGEST, LARGEST, tl.PropagateNan.ALL)
    row, column = first_row + tl.arange(0, QUERIES)[:, None], tl.arange(0, COLUMNS)[None, :]
    out_ptr += (((head // HEADS).to(tl.int64) * tokens + row) * HEADS + head % HEADS) * SIZE
    tl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty), (row < tokens) & (column < SIZE))


def in_tiles(tiling: Tiling, query: Tensor, key: Tensor, value: Tensor, *rotation: Any) -> Tensor:
    from triton.tools.tensor_descriptor import TensorDescriptor

    batch, tokens, heads, head_size = query.shape
    (q, k, v), scales = launch_quantize(query, key, value, *rotation)
    out, columns = query.new_empty(batch, tokens, heads * head_size), q.shape[-1]
    launch(
        _fp8_attention_program,
        (batch * heads * blocks_needed(tokens, tiling.queries),),
        TensorDescriptor.from_tensor(q.view(-1, columns), [tiling.queries, columns]),
        TensorDescriptor.from_tensor(k.view(-1, columns), [TILE, columns]),
        TensorDescriptor.from_tensor(v.view(-1, TILE), [columns, TILE]),
        *(scales, out, tokens, scales.numel() // 3),
        HEADS=heads,
        SIZE=head_size,
        LOG2_SCALE=_log2_scale(head_size),
        LARGEST=torch.finfo(query.dtype).max,
        DEFERRED=tiling.deferred,
        TOP_WEIGHT=TOP_WEIGHT,
        MAX_DROP=MAX_DROP,
        MAX_FACTOR=MAX_FACTOR,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
    )
    return out


def in_16_bits(
    query: Tensor, key: Tensor, value: Tensor, cos: Any, sin: Any, options: RotaryOptions
) -> Tensor:
    if cos is not None or options.query_weight is not None:
        query, key = rotary(query, key, cos, sin, *options)
    return flash_attention.attention(query, key, value)


@per_layout
def autotuner(
    query: Tensor, key: Tensor, value: Tensor, cos: Any, sin: Any, options: RotaryOptions
) -> Autotuner:
    batch, tokens, heads, head_size = query.shape
    candidates: dict[str, Candidate] = {"16-bit": in_16_bits}
    room, columns = shared_memory(query.device), columns_for(head_size)
    candidates |= {str(t): partial(in_tiles, t) for t in TILINGS if t.shared_bytes(columns) <= room}
    norm = 0 if options.query_weight is None else len(options.query_weight)
    site = f"fp8 attention, {batch} x {heads} heads of {head_size}, {query.dtype}"
    return Autotuner(f"{site}, norm of {norm}, rotary {cos is not None}", tokens, candidates)


def _if_faster(query: Tensor, *rest: Any) -> Tensor | None:
    winner = autotuner(query, *rest).choose(query, *rest)
    return None if winner is in_16_bits else winner(query, *rest)


def attention(query: Tensor, key: Tensor, value: Tensor, *rotation: Any) -> Tensor | None:
    """[batch, tokens, width], or None where 16 bits are faster. `rotation` is as in `quantize`."""
    if why_no_triton(query.device):
        return reference(query, key, value, *rotation)
    return or_else("fp8 attention", _if_faster, lambda *_: None, query, key, value, *rotation)
