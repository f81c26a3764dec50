"""One new token of each row: rotary positions, the cache write, and attention over the cache.

`query`, `key` and `value` are [batch, 1, heads, head size] views, with `cos` and `sin` as for
`rotary` in halves, or None for no rotation. `cache` is [rows, 2, key heads, slots, head size]: a
view of keys and values whose last slot is the new token's. Rows are padded on the left, and the
batch may have unused rows after them. `AttentionOptions` adds a window, a soft cap or sinks, and
`RotaryOptions` another layout or an RMS norm of each head.

The Triton program never sees `cache`. It finds each row through `places`, on the device, so one
CUDA graph serves every cache and every length. Programs share out a row's tokens and leave partial
results, which a second program combines.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.attention.flash_attention import softmax_step
from optpipe.kernels.attention.prefill_attention import SOFTMAX, AttentionOptions, attend_plainly
from optpipe.kernels.dispatch import jit, launch, or_else, power_of_two_above, tl, why_no_triton
from optpipe.kernels.first_use import may_read_results, require_close
from optpipe.kernels.matmul.split_k import multiprocessors
from optpipe.kernels.rotary import (
    RotaryOptions,
    load_rotated,
    rotary,
    rotate,
    row_pitch,
    turned_columns,
)

MAX_HEAD_SIZE, MAX_GROUP, MAX_SPLITS = 256, 64, 32
BLOCK_BYTES = 2**14  # Of keys, and as many of values, that a program reads at once.
PROGRAMS_PER_MULTIPROCESSOR = 3  # As many as its registers hold.
HALVES = RotaryOptions("halves")
_LEAST_DOT = 16
_MAX_FIRST_ERROR = 0.25  # It looks for a wrong program. Large scores magnify mere rounding.
_checked: set[Hashable] = set()


def locate(cache: Tensor, lengths: list[int], batch: int) -> list[list[int]]:
    """`places`: each row's first real key's address, the slots of a head, and the row's length."""
    row_stride, _, head_stride, slot_stride, _ = cache.stride()
    places = [[0, 0, 0]] * batch
    for row, length in enumerate(lengths):
        offset = row * row_stride + (cache.shape[3] - length) * slot_stride
        address = cache.data_ptr() + offset * cache.itemsize
        places[row] = [address, head_stride // slot_stride, length]
    return places


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    cache: Tensor,
    places: Tensor,
    scale: float,
    options: AttentionOptions = SOFTMAX,
    turning: RotaryOptions = HALVES,
) -> Tensor:
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("decoding needs its Triton kernel")  # A graph would keep this `cache`.
    rows, _, key_heads, slots, head_size = cache.shape
    query, key = rotary.reference(query, key, None, None, *turning)
    if cos is not None and sin is not None:  # For one token, operations cost more than arithmetic.
        both = rotate(torch.cat([query, key], 2), cos, sin, turning.layout)
        query, key = both.split_with_sizes([query.shape[2], key_heads], 2)
    if unused := query.shape[0] - rows:
        query, key, value, places = query[:rows], key[:rows], value[:rows], places[:rows]
    cache.select(3, -1).copy_(torch.cat([key, value], 1))
    if options.window and slots > options.window:
        cache, slots = cache[:, :, :, -options.window :], options.window
    keys, values = cache.unbind(1)
    real = None  # On a CPU, the mask would cost as much as the attention.
    if not (options.is_softmax and places.is_cpu and all(n >= slots for *_, n in places.tolist())):
        real = torch.arange(slots, 0, -1, device=cache.device) <= places[:, 2, None, None, None]
    if real is None or options.is_softmax:
        groups = query.reshape(rows, key_heads, -1, head_size)
        out = functional.scaled_dot_product_attention(groups, keys, values, real, scale=scale)
    else:
        out = attend_plainly(query.transpose(1, 2), keys, values, real, scale, options)
    out = out.reshape(rows, 1, -1)
    return functional.pad(out, (0, 0, 0, 0, 0, unused)) if unused else out


def why_no_kernel(cache: Tensor, heads: int) -> str | None:
    """Without the kernel, a step cannot be a CUDA graph."""
    key_heads, head_size = cache.shape[2], cache.shape[4]
    if head_size % 8 or head_size > MAX_HEAD_SIZE or heads > MAX_GROUP * key_heads:
        return f"it does not take {heads} heads of size {head_size} on {key_heads} kv heads"
    # Triton's interpreter multiplies bfloat16 wrongly.
    if cache.dtype == torch.float64 or (cache.is_cpu and cache.dtype == torch.bfloat16):
        return f"it does not take {cache.dtype}"
    return why_no_triton(cache.device)


@jit
def _has_work(split: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return split * BLOCK + (split > 0).to(tl.int32) < length


@jit
def _capped(score: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP is not None:
        fade = tl.exp(tl.abs(score) * (-2 / CAP))
        score = tl.where(score < 0, -CAP, CAP) * (1 - fade) / (1 + fade)  # CAP tanh(score / CAP)
    return score


@jit(do_not_specialize_on_alignment=["places_ptr"])
def _split_program(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    places_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    log_weight_ptr: tl.tensor,
    query_pitch: int,
    key_pitch: int,
    value_pitch: int,
    scale: float,
    query_weight_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    LAYOUT: tl.constexpr,
    TURNED: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    MEMBERS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes every nth block of the old tokens. The first split also takes the new one."""
    head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, splits = tl.num_programs(0), tl.num_programs(2)
    member, column = tl.arange(0, MEMBERS)[:, None], tl.arange(0, COLUMNS)[None, :]
    in_head = column < SIZE
    in_group = (member < GROUP) & in_head

    # None of these loads waits for another.
    address, capacity = tl.load(places_ptr + 3 * row), tl.load(places_ptr + 3 * row + 1)
    length = tl.load(places_ptr + 3 * row + 2).to(tl.int32)
    members_ptr = query_ptr + row * query_pitch + (head * GROUP + member) * SIZE
    of_query = cos_ptr, sin_ptr, row, query_weight_ptr, None, EPS, False
    query = load_rotated(
        members_ptr, column, in_group, SIZE, SIZE, TURNED, LAYOUT, OFFSET, *of_query
    )
    key_ptr += row * key_pitch + head * SIZE
    of_key = cos_ptr, sin_ptr, row, key_weight_ptr, None, EPS, False
    key = load_rotated(key_ptr, column, in_head, SIZE, SIZE, TURNED, LAYOUT, OFFSET, *of_key)
    value = tl.load(value_ptr + row * value_pitch + head * SIZE + column, in_head, 0.0)
    if WINDOW is not None:
        passed = tl.maximum(length - WINDOW, 0)
        address += passed.to(tl.int64) * (SIZE * key.dtype.primitive_bitwidth // 8)
        length -= passed

    start = split * BLOCK
    if _has_work(split, length, BLOCK):
        row_ptr = tl.multiple_of(address.to(tl.pointer_type(key.dtype)), 16)
        keys_ptr = row_ptr + head * capacity * SIZE + column
        values_ptr = keys_ptr + key_heads * capacity * SIZE
        old = length - 1
        tl.store(keys_ptr + old * SIZE, key, in_head & (split == 0))
        tl.store(values_ptr + old * SIZE, value, in_head & (split == 0))

        peak = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale, CAP)
        peak = tl.where(split == 0, peak, -float("inf"))
        total = tl.zeros((MEMBERS,), tl.float32) + (split == 0).to(tl.float32)
        out = total[:, None] * value.to(tl.float32)
        while start < old:
            token = start + tl.arange(0, BLOCK)
            inside = (token < old)[:, None] & in_head
            keys = tl.load(keys_ptr + token[:, None] * SIZE, inside, 0.0)
            values = tl.load(values_ptr + token[:, None] * SIZE, inside, 0.0)
            scores = _capped(tl.dot(query, keys.trans(), input_precision="ieee") * scale, CAP)
            scores = tl.where((token < old)[None, :], scores, -float("inf"))
            weights, shrink, peak, total = softmax_step(scores, peak, total, 1.0)
            out = tl.dot(weights.to(values.dtype), values, out * shrink[:, None], "ieee")
            start += splits * BLOCK

        slot = ((row * key_heads + head) * GROUP + member) * splits + split
        tl.store(partial_ptr + slot * SIZE + column, out / total[:, None], in_group)
        tl.store(log_weight_ptr + slot, (peak + tl.log2(total))[:, None], member < GROUP)


@jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["places_ptr"])
def _combine_program(
    partial_ptr: tl.tensor,
    log_weight_ptr: tl.tensor,
    places_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: int,
    sinks_ptr: tl.tensor,
    WINDOW: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    head = row * tl.num_programs(0) + tl.program_id(0)
    split, column = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    slot = head * splits + split
    length = tl.load(places_ptr + 3 * row + 2)
    if WINDOW is not None:
        length = tl.minimum(length, WINDOW)
    log_weight = tl.load(log_weight_ptr + slot, split < splits)
    inside = (split < splits)[:, None] & (column < SIZE)
    partial = tl.load(partial_ptr + slot[:, None] * SIZE + column, inside)

    used = (split < splits) & _has_work(split, length, BLOCK)
    log_weight = tl.where(used, log_weight, -1e38)
    weight = tl.where(used, tl.exp2(log_weight - tl.max(log_weight)), 0.0)
    out = tl.sum(tl.where(used[:, None], partial, 0.0) * weight[:, None], 0)
    out /= tl.maximum(tl.sum(weight), 1.0)  # An unused row gives zeros.
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + tl.program_id(0)).to(tl.float32) * 1.4426950408889634  # log2(e)
        lead = tl.minimum(sink - tl.max(log_weight), 100.0)
        out /= 1 + tl.exp2(lead) / tl.maximum(tl.sum(weight), 1.0)
    tl.store(out_ptr + head * SIZE + column, out.to(out_ptr.dtype.element_ty), column < SIZE)


def count_splits(device: torch.device, pairs: int) -> int:
    """Enough to fill the GPU, for that many pairs of a row and a kv head."""
    programs = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(device)
    return min(max(programs // pairs, 1), MAX_SPLITS) if programs else 3


def _launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    _cache: Tensor,
    places: Tensor,
    scale: float,
    options: AttentionOptions = SOFTMAX,
    turning: RotaryOptions = HALVES,
) -> Tensor:
    query, key, value = (x if row_pitch(x) else x.contiguous() for x in (query, key, value))
    (batch, _, heads, head_size), key_heads = query.shape, key.shape[2]
    tables = (x if x is None else x.expand(batch, 1, -1).contiguous() for x in (cos, sin))
    vectors = turning.query_weight, turning.key_weight, options.sinks
    *weights, sinks = (x if x is None else x.contiguous() for x in vectors)
    splits = count_splits(query.device, batch * key_heads)
    partial = query.new_empty(batch, heads, splits, head_size, dtype=torch.float32)
    log_weight = partial.new_empty(batch, heads, splits)
    out = query.new_empty(batch, 1, heads * head_size)
    columns = max(power_of_two_above(head_size), _LEAST_DOT)
    block = min(BLOCK_BYTES // (columns * query.itemsize), 64)
    sizes = {"SIZE": head_size, "COLUMNS": columns, "BLOCK": block, "WINDOW": options.window}
    launch(
        _split_program,
        (key_heads, batch, splits),
        *(query, key, value, *tables, places, partial, log_weight),
        *map(row_pitch, (query, key, value)),
        scale * math.log2(math.e),
        *weights,
        EPS=turning.eps,
        OFFSET=turning.weight_offset,
        LAYOUT=turning.layout,
        TURNED=head_size if cos is None else turned_columns(cos, turning.layout),
        CAP=options.soft_cap and options.soft_cap * math.log2(math.e),
        GROUP=heads // key_heads,
        MEMBERS=max(power_of_two_above(heads // key_heads), _LEAST_DOT),
        **sizes,
    )
    combined = partial, log_weight, places, out, splits, sinks
    launch(_combine_program, (heads, batch), *combined, SPLITS=MAX_SPLITS, **sizes)
    return out


def _launch_checked(*arguments: Any) -> Tensor:
    """Each set of options is another program, and its first result is compared with PyTorch's."""
    out = _launch(*arguments)
    query, key, _, cos, *_, options, turning = arguments
    turned = query.shape[3] if cos is None else turned_columns(cos, turning.layout)
    extras = options.window, options.soft_cap, options.sinks, turning.query_weight
    variant = *(x is not None for x in extras), turning.layout != "halves", turned < query.shape[3]
    kind = variant, query.shape[2:], key.shape[2], query.dtype, query.device
    if any(variant) and kind not in _checked and may_read_results(query):
        require_close(out, reference(*arguments), _MAX_FIRST_ERROR)
        _checked.add(kind)
    return out


def _norms_each_head(turning: RotaryOptions, head_size: int) -> bool:
    """Whether the program's own norm, or none, is all that `turning` asks for."""
    weights = turning.query_weight, turning.key_weight
    others = turning.query_bias, turning.key_bias, turning.query_text_weight
    by_head = all(weight is None or weight.shape == (head_size,) for weight in weights)
    return by_head and turning.norm == "rms" and all(other is None for other in others)


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    cache: Tensor,
    places: Tensor,
    scale: float,
    options: AttentionOptions = SOFTMAX,
    turning: RotaryOptions = HALVES,
) -> Tensor:
    """Gives [batch, 1, heads * head size].

    Not a `Kernel`: it writes where no tracer could follow.
    """
    if not _norms_each_head(turning, query.shape[3]):
        query, key = rotary(query, key, cos, sin, *turning)
        cos, sin, turning = None, None, HALVES
    arguments = query, key, value, cos, sin, cache, places, scale, options, turning
    if why_no_kernel(cache, query.shape[2]):
        return reference(*arguments)
    return or_else("decode_attention", _launch_checked, reference, *arguments)
