"""q, k and v in e4m3, as `fp8_attention` reads them. The norm and rotary are done on the way.

The inputs are [batch, tokens, heads, head size] views, and the rest is as for `rotary`. Each
tile of a head's tokens gets one scale: e4m3 is floating-point, so finer scales gain nothing.

A trained model's keys often share a large mean, which would use up their few digits. Softmax is
the same whatever is subtracted from every key, so the mean of a sample serves, and costs no pass.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import (
    FLOAT_DTYPES,
    blocks_needed,
    jit,
    launch,
    power_of_two_above,
    tl,
)
from optpipe.kernels.quant.fp8_rows import FP8
from optpipe.kernels.rotary import RotaryOptions, rotary

TILE = 128
MAX_HEAD_SIZE = 128
MIN_COLUMNS = 32  # The depth of one fp8 instruction. Heads are padded with zeros.
MIN_SCALE = 2.0**-24  # Attention multiplies by ratios of scales, which must stay finite.
GOLDEN = 40503  # Of 2**16. Steps of this share of the tokens never keep to a column of an image.


class Fp8Heads(NamedTuple):
    values: Tensor
    """[3, batch, heads, tiles, TILE, columns]. `launch_quantize` transposes the tiles of v."""
    scales: Tensor
    """[3, batch, heads, tiles]"""


def columns_for(head_size: int) -> int:
    return max(power_of_two_above(head_size), MIN_COLUMNS)


def supports(
    query: Tensor, key: Tensor, value: Tensor, cos: Any, sin: Any, options: RotaryOptions
) -> bool:
    """Of `options`, it has what diffusion transformers use: RMS norms, and whole heads in pairs."""
    is_plain = cos is None and options.query_weight is None
    return (
        query.dtype in FLOAT_DTYPES
        and (query.shape, query.dtype) == (key.shape, key.dtype) == (value.shape, value.dtype)
        and query.shape[3] <= MAX_HEAD_SIZE
        and query.numel() > 0
        and (is_plain or rotary.supports(query, key, cos, sin, *options))
        and (options.layout, options.norm, options.weight_offset) == ("pairs", "rms", 0)
        and options.query_bias is options.key_bias is None
        and (cos is None or 2 * cos.shape[-1] == query.shape[3])
    )


def quantize(
    query: Tensor, key: Tensor, value: Tensor, cos: Any, sin: Any, options: RotaryOptions
) -> Fp8Heads:
    _, tokens, _, head_size = query.shape
    query, key = rotary.reference(query.float(), key.float(), cos, sin, *options)
    sample = torch.arange(TILE, device=key.device) * GOLDEN % 2**16 * tokens // 2**16
    heads = torch.stack([query, key - key[:, sample].mean(1, keepdim=True), value.float()])
    padding = 0, columns_for(head_size) - head_size, 0, -tokens % TILE
    tiles = functional.pad(heads.transpose(2, 3), padding).unflatten(3, (-1, TILE))
    scales = (tiles.abs().amax((-2, -1)) / 448).clamp_min(MIN_SCALE)
    return Fp8Heads((tiles * (1 / scales)[..., None, None]).to(FP8), scales)


@jit
def _columns(COLUMNS: tl.constexpr) -> tl.tensor:
    """Eight to a thread in every type, to match the four angles that one load brings."""
    return tl.max_contiguous(tl.arange(0, COLUMNS), 8)[None, :]


@jit
def _load(
    source: tl.tuple, place: tl.tuple, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    x_ptr, batch_stride, token_stride, head_stride = source
    batch, head, token, tokens = place
    column = _columns(COLUMNS)
    x_ptr += batch * batch_stride + head * head_stride + token.to(tl.int64) * token_stride
    return tl.load(x_ptr + column, (token < tokens) & (column < SIZE), 0.0).to(tl.float32)


@jit
def _load_rotated(
    source: tl.tuple,
    norm: tl.tuple,
    tables: tl.tuple,
    settings: tl.tuple,
    place: tl.tuple,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A norm across heads comes with each token's length, since a tile holds just one head."""
    weight_ptr, text_weight_ptr, length_ptr = norm
    cos_ptr, sin_ptr, table_stride = tables
    eps, text_tokens = settings
    batch, head, token, tokens = place
    x, column = _load(source, place, SIZE, COLUMNS), _columns(COLUMNS)
    token = tl.minimum(token, tokens - 1)
    if weight_ptr is not None:
        if length_ptr is None:
            mean_square, first = tl.sum(x * x, 1)[:, None] / SIZE, 0
        else:
            length = tl.load(length_ptr + batch * tokens + token)
            mean_square, first = length * length / (HEADS * SIZE), head * SIZE
        weight = tl.load(weight_ptr + first + column, column < SIZE, 0.0)
        if text_weight_ptr is not None:
            text_weight = tl.load(text_weight_ptr + first + column, column < SIZE, 0.0)
            weight = tl.where(token < text_tokens, text_weight, weight)
        x = x * tl.rsqrt(mean_square + eps) * weight.to(tl.float32)
    if cos_ptr is not None:
        pair = tl.arange(0, COLUMNS // 2)[None, :]
        angle = batch * table_stride + token * (SIZE // 2) + pair
        cos = tl.load(cos_ptr + angle, pair < SIZE // 2, 0.0)
        sin = tl.load(sin_ptr + angle, pair < SIZE // 2, 0.0)
        even, odd = tl.split(tl.reshape(x, (x.shape[0], COLUMNS // 2, 2)))
        x = tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape)
    return x


@jit(do_not_specialize=["tokens", "text_tokens"])
def _key_mean_program(
    mean_ptr: tl.tensor,
    key: tl.tuple,
    key_norm: tl.tuple,
    tables: tl.tuple,
    eps: float,
    text_tokens: int,
    tokens: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    GOLDEN: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    sample = (tl.arange(0, TILE) * GOLDEN % 65536).to(tl.int64) * tokens >> 16
    place = program // HEADS, program % HEADS, sample[:, None], tokens
    settings = eps, text_tokens
    keys = _load_rotated(key, key_norm, tables, settings, place, HEADS, SIZE, COLUMNS)
    tl.store(mean_ptr + program * COLUMNS + tl.arange(0, COLUMNS), tl.sum(keys, 0) / TILE)


@jit
def _encode(x: tl.tensor, scale_ptr: tl.tensor, MIN_SCALE: tl.constexpr) -> tl.tensor:
    scale = tl.maximum(tl.max(tl.max(tl.abs(x), 1), 0) / 448.0, MIN_SCALE)
    tl.store(scale_ptr, scale)
    return (x * (1.0 / scale)).to(tl.float8e4nv)


@jit
def as_operand(weight: tl.tensor) -> tl.tensor:
    """Reorders a tile's keys as `_operand_order` does.

    A thread holds pairs of a product's columns, 8 apart, but an fp8 operand's in fours. In this
    order it already has the ones that it needs, so no threads exchange weights.
    """
    rows: tl.constexpr = weight.shape[0]
    keys: tl.constexpr = weight.shape[1]
    split = tl.reshape(weight, (rows, keys // 16, 2, 4, 2))
    return tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), (rows, keys))


@jit
def _operand_order(n: tl.tensor) -> tl.tensor:
    return n // 16 * 16 + n // 2 % 2 * 8 + n // 4 % 4 * 2 + n % 2


@jit(do_not_specialize=["tokens", "text_tokens"])
def _quantize_program(
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    query: tl.tuple,
    query_norm: tl.tuple,
    value: tl.tuple,
    key: tl.tuple,
    key_norm: tl.tuple,
    tables: tl.tuple,
    eps: float,
    text_tokens: int,
    tokens: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    MIN_SCALE: tl.constexpr,
) -> None:
    """One tile of q, k or v. Neighbouring programs take the same tokens, and so share angles."""
    program, tiles = tl.program_id(0), tl.cdiv(tokens, TILE)
    head, part = (program % HEADS).to(tl.int64), program // HEADS % 3
    tile, batch = program // (3 * HEADS) % tiles, (program // (3 * HEADS) // tiles).to(tl.int64)
    number = part * (tl.num_programs(0) // 3) + (batch * HEADS + head) * tiles + tile
    out_ptr += number * (TILE * COLUMNS)
    row, column = tl.arange(0, TILE)[:, None], _columns(COLUMNS)
    token = tile * TILE + row
    place, settings = (batch, head, token, tokens), (eps, text_tokens)
    if part == 0:
        q = _load_rotated(query, query_norm, tables, settings, place, HEADS, SIZE, COLUMNS)
        tl.store(out_ptr + row * COLUMNS + column, _encode(q, scale_ptr + number, MIN_SCALE))
    elif part == 1:
        k = _load_rotated(key, key_norm, tables, settings, place, HEADS, SIZE, COLUMNS)
        mean = tl.load(mean_ptr + (batch * HEADS + head) * COLUMNS + column)
        k = tl.where(token < tokens, k - mean, 0.0)
        tl.store(out_ptr + row * COLUMNS + column, _encode(k, scale_ptr + number, MIN_SCALE))
    else:  # Transposed, since both operands of an fp8 matmul must run along its depth.
        v = _load(value, (batch, head, tile * TILE + _operand_order(row), tokens), SIZE, COLUMNS)
        tl.store(out_ptr + column * TILE + row, _encode(v, scale_ptr + number, MIN_SCALE))


def _source(x: Tensor) -> tuple[Any, ...]:
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, *x.stride()[:3]


def _norm(x: Tensor, weight: Tensor | None, text_weight: Tensor | None) -> tuple[Any, ...]:
    is_across = weight is not None and len(weight) > x.shape[3]
    lengths = torch.linalg.vector_norm(x, dim=(2, 3), dtype=torch.float32) if is_across else None
    return weight, text_weight, lengths


def _tables(cos: Any, sin: Any) -> tuple[Any, ...]:
    if cos is None:
        return None, None, 0
    is_shared = cos.ndim == 2 or len(cos) == 1
    return cos.contiguous(), sin.contiguous(), 0 if is_shared else cos[0].numel()


def launch_quantize(
    query: Tensor, key: Tensor, value: Tensor, cos: Any, sin: Any, options: RotaryOptions
) -> Fp8Heads:
    batch, tokens, heads, head_size = query.shape
    columns, shape = columns_for(head_size), (3, batch, heads, blocks_needed(tokens, TILE))
    values = query.new_empty((*shape, TILE, columns), dtype=FP8)
    scales = query.new_empty(shape, dtype=torch.float32)
    means = query.new_empty((batch, heads, columns), dtype=torch.float32)
    of_query = _source(query), _norm(query, options.query_weight, options.query_text_weight)
    of_key = _source(key), _norm(key, options.key_weight, options.key_text_weight)
    shared = _tables(cos, sin), options.eps, options.text_tokens, tokens
    sizes = {"HEADS": heads, "SIZE": head_size, "COLUMNS": columns, "TILE": TILE, "num_warps": 8}
    launch(_key_mean_program, (batch * heads,), means, *of_key, *shared, GOLDEN=GOLDEN, **sizes)
    launch(
        _quantize_program,
        (scales.numel(),),
        *(values, scales, means, *of_query, _source(value), *of_key, *shared),
        MIN_SCALE=MIN_SCALE,
        maxnreg=128,  # So that one program loads while another computes.
        **sizes,
    )
    return Fp8Heads(values, scales)
