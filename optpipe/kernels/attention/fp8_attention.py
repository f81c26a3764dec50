"""Unmasked self-attention with both matmuls in e4m3, on what `fp8_heads` makes of q, k and v."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optpipe.kernels.attention import flash_attention
from optpipe.kernels.attention.fp8_heads import (
    TILE,
    columns_for,
    launch_quantize,
    quantize,
)
from optpipe.kernels.attention.fp8_softmax import constants_for, store, weigh
from optpipe.kernels.autotune import Autotuner, Candidate, per_layout
from optpipe.kernels.dispatch import (
    blocks_needed,
    capability,
    jit,
    launch,
    or_else,
    shared_memory,
    tl,
    why_no_triton,
)
from optpipe.kernels.quant.fp8_rows import FP8, has_fp8
from optpipe.kernels.rotary import RotaryOptions, rotary


class Tiling(NamedTuple):
    queries: int
    warps: int
    stages: int
    registers: int | None = None
    """At most, so that more programs share a multiprocessor."""
    specialized: bool = False
    """By `fp8_hopper`, whose queries and warps are fixed."""

    def fits(self, device: torch.device, head_size: int) -> bool:
        if self.specialized and not (device.type == "cuda" and capability(device) == (9, 0)):
            return False
        tiles = (self.queries + 2 * self.stages * TILE) * columns_for(head_size)
        return tiles + 1024 <= shared_memory(device)


TILINGS = (
    Tiling(64, warps=4, stages=2),  # It fits Ada's shared memory.
    Tiling(64, warps=4, stages=2, registers=168),
    Tiling(64, warps=4, stages=3),
    Tiling(192, warps=12, stages=2, specialized=True),
)


def why_not_on(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if not has_fp8(device):
        return "fp8 attention needs an NVIDIA GPU of compute capability 8.9 or newer"
    return why_no_triton(device)


def reference(query: Tensor, key: Tensor, value: Tensor, *rotation: Any) -> Tensor:
    """The same roundings to e4m3, with every sum in float32."""
    tokens, constants = query.shape[1], constants_for(query)
    (q, k, v), (q_scales, k_scales, v_scales) = quantize(query, key, value, *rotation)
    q = q.float().flatten(2, 3)
    q_scales = q_scales.repeat_interleave(TILE, 2)[..., None] * constants.log2_scale
    peak = torch.full_like(q_scales, -math.inf)
    mixed, total = torch.zeros_like(q), torch.zeros_like(peak)
    for tile, first in enumerate(range(0, tokens, TILE)):
        keys, values = (x[:, :, tile, : tokens - first].float() for x in (k, v))
        k_scale, v_scale = (x[:, :, tile, None, None] for x in (k_scales, v_scales))
        score = q @ keys.mT * (q_scales * k_scale).clamp_max(constants.max_factor)
        top = score.amax(-1, keepdim=True).maximum(peak - constants.max_drop)
        weight = (score - top + constants.top_weight).exp2()
        earlier, peak = peak, peak.maximum(top)
        shrink, share = (earlier - peak).exp2(), (top - peak).exp2()
        mixed = mixed * shrink + weight.to(FP8).float() @ values * (share * v_scale)
        total = total * shrink + weight.sum(-1, keepdim=True) * share
    out = (mixed / total)[:, :, :tokens, : constants.size].clamp(
        -constants.largest, constants.largest
    )
    return out.to(query.dtype).transpose(1, 2).flatten(2)


@jit
def _attend_to_tiles(
    mixed: tl.tensor,
    state: tl.tuple,
    inputs: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    real_keys: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    query, query_scale, keys, values, key_scale_ptr, value_scale_ptr = inputs
    TILE: tl.constexpr = keys.block_shape[0]
    COLUMNS: tl.constexpr = keys.block_shape[1]
    key_scale = tl.load(key_scale_ptr + start)
    for tile in range(start, stop):
        scale = query_scale * key_scale
        # A tile ahead, or it would come through shared memory, behind a barrier. v's follow k's.
        key_scale, unit = tl.load(key_scale_ptr + tile + 1), tl.load(value_scale_ptr + tile)
        score = tl.dot(query, keys.load([tile * TILE, 0]).T)
        if real_keys is not None:
            score = tl.where(tl.arange(0, TILE)[None, :] < real_keys, score, float("-inf"))
        weight, rescale, state = weigh(score, scale, unit, state, C)
        mixed = tl.fma(mixed, rescale, tl.dot(weight, values.load([tile * COLUMNS, 0]).T))
    return mixed, state


@jit(do_not_specialize=["tokens", "all_tiles"])
def _fp8_attention_program(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    all_tiles: int,
    C: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = queries.block_shape[0]
    TILE: tl.constexpr = keys.block_shape[0]
    COLUMNS: tl.constexpr = keys.block_shape[1]
    programs, tiles = tl.cdiv(tokens, QUERIES), tl.cdiv(tokens, TILE)
    head, first_row = tl.program_id(0) // programs, tl.program_id(0) % programs * QUERIES
    first = head * tiles
    query = queries.load([first * TILE + first_row, 0])
    query_scale = tl.load(scale_ptr + first + first_row // TILE) * C.log2_scale
    inputs = query, query_scale, keys, values, scale_ptr + all_tiles, scale_ptr + 2 * all_tiles

    lowest = tl.full((QUERIES,), float("-inf"), tl.float32)
    state = tl.zeros_like(lowest), lowest, lowest, tl.full((), 1.0, tl.float32)
    mixed, ragged = tl.zeros((QUERIES, COLUMNS), tl.float32), first + tokens // TILE
    mixed, state = _attend_to_tiles(mixed, state, inputs, first, ragged, None, C)
    mixed, state = _attend_to_tiles(mixed, state, inputs, ragged, first + tiles, tokens % TILE, C)
    row, column = first_row + tl.arange(0, QUERIES)[:, None], tl.arange(0, COLUMNS)[None, :]
    store(out_ptr, mixed, state, (head, row, column, tokens), C)


def in_tiles(tiling: Tiling, query: Tensor, key: Tensor, value: Tensor, *rotation: Any) -> Tensor:
    from triton.tools.tensor_descriptor import TensorDescriptor

    batch, tokens, heads, head_size = query.shape
    (q, k, v), scales = quantized = launch_quantize(query, key, value, *rotation)
    out, columns = query.new_empty(batch, tokens, heads * head_size), q.shape[-1]
    if tiling.specialized:
        from optpipe.kernels.attention import fp8_hopper

        fp8_hopper.attend(quantized, out, tiling.stages, constants_for(query))
        return out
    launch(
        _fp8_attention_program,
        (batch * heads * blocks_needed(tokens, tiling.queries),),
        TensorDescriptor.from_tensor(q.view(-1, columns), [tiling.queries, columns]),
        TensorDescriptor.from_tensor(k.view(-1, columns), [TILE, columns]),
        TensorDescriptor.from_tensor(v.view(-1, TILE), [columns, TILE]),
        *(scales, out, tokens, scales.numel() // 3),
        C=constants_for(query),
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
    candidates |= {str(t): partial(in_tiles, t) for t in TILINGS if t.fits(query.device, head_size)}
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
