"""Triton programs that multiply a few rows by int4 weights, laid out as in int4_weights.py.

Unpacking a weight takes about as long as reading it. So they multiply by the bare levels, and
scale once for each group:

    Σ x · weight = scale · Σ x · level + (offset - 8 · scale) · Σ x

Sums are float32. Sizes are not constants, so one binary for each tiling serves every layer.
"""

from __future__ import annotations

from optpipe.kernels.dispatch import at_compile_time, is_compiled, jit, tl
from optpipe.kernels.quant.int4_weights import as_int32, scale_and_offset


@jit
def _add_products(sums: tl.tensor, words: tl.tensor, x: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Adds level · x · 2⁻⁶⁹ for the nibble at BIT, which is at most 20. |x| must be below 2⁴⁸.

    Masked and read as a float32, the nibble is level · 2^(BIT - 149). GPUs multiply such subnormals
    at full speed, so a weight costs an AND and an FMA.
    """
    return (words & 15 << BIT).to(tl.float32, bitcast=True) * (x * 2.0 ** (80 - BIT)) + sums


@jit
def add_half_groups(
    total: tl.tensor, words: tl.tensor, pairs: tl.tensor, x_tile: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """Adds Σ x · weight. `words` is [half groups, columns, 4], and `x_tile` is for nibble 0."""
    scale, offset = scale_and_offset(pairs)
    products = tl.zeros(words.shape, tl.float32)
    x_sums = tl.zeros(x_tile.shape, tl.float32)
    for j in tl.static_range(4):
        x = tl.load(x_tile + 16 * j, real, 0.0).to(tl.float32)
        x_sums += x
        even, odd = x.reshape(words.shape[0], 1, 4, 2).split()
        products = _add_products(products, words, even, 4 * j)
        if j < 2:
            products = _add_products(products, words, odd, 16 + 4 * j)
        else:
            products = _add_products(products, words >> 8, odd, 8 + 4 * j)
    x_sum = tl.sum(x_sums, 2, keep_dims=True)
    total += scale * (tl.sum(products, 2, keep_dims=True) * 2.0**69 - 8 * x_sum)
    return total + offset * x_sum


@jit(do_not_specialize=["groups"])
def gemv_program(
    x_ptr: tl.tensor,
    weight_q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    groups: int,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    read = tl.minimum(column, width - 1)  # Columns past the end are not stored.
    bias = tl.load(bias_ptr + read).to(tl.float32) if bias_ptr is not None else 0.0
    # [half groups, columns, pairs of words]: a thread loads 16 bytes from each column.
    half, i = tl.arange(0, 2 * GROUPS)[:, None, None], tl.arange(0, 4)[None, None, :]
    first = read.to(tl.int64)[None, :, None] * groups
    words_tile = as_int32(weight_q_ptr) + first * 8 + half * 4 + i
    scales_tile = as_int32(scales_ptr) + first + half // 2
    x_tile = x_ptr + half // 2 * 64 + half % 2 * 8 + tl.arange(0, 8)[None, None, :]
    total = tl.zeros((2 * GROUPS, COLUMNS, 1), tl.float32)
    for start in range(0, groups, GROUPS):
        real = half // 2 < groups - start
        words = tl.load(words_tile + start * 8, real, 0, eviction_policy="evict_first")
        pairs = tl.load(scales_tile + start, real, 0)
        total = add_half_groups(total, words, pairs, x_tile + start * 64, real)
    out = tl.sum(total, 0).reshape(COLUMNS) + bias
    tl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty), column < width)


@at_compile_time
def _assembly(shift: int, bits: int) -> str:
    """`words >> shift & 15 | bits`, for the two words in a register."""
    return f"shr.b32 $0, $1, {shift}; lop3.b32 $0, $0, 0x000F000F, {bits * 0x10001}, 0xEA;"


@jit
def _as_floats(words: tl.tensor, J: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Nibble J as a float's last bits: level · 2⁻²⁴ in float16, and level + 128 in bfloat16.

    The like of that in float16 adds 1024, of which a tensor core's sum would lose too many digits.
    """
    bits: tl.constexpr = 0 if dtype == tl.float16 else 0x4300
    if is_compiled():
        assembly: tl.constexpr = _assembly(4 * J, bits)
        floats = tl.inline_asm_elementwise(assembly, "=r,r", [words], dtype.value, True, 2)
    else:
        floats = (words >> 4 * J & 15 | bits).to(dtype, bitcast=True)
    return floats


@jit(do_not_specialize=["groups", "rows"])
def tile_program(
    x_ptr: tl.tensor,
    weight_q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    groups: int,
    rows: int,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """A batch of matmuls, one for each group, which Triton deals out to the warps.

    They are transposed, since tensor cores take their left operand from registers.
    """
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    middle: tl.constexpr = 8 if dtype == tl.float16 else 8 + 128
    unit: tl.constexpr = 2.0**24 if dtype == tl.float16 else 1.0
    tile = tl.program_id(0)  # Neighbours share their weights, which come from main memory.
    row = (tile % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    column = (tile // tl.cdiv(rows, ROWS) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    read = tl.minimum(column, width - 1)
    bias = tl.load(bias_ptr + read).to(tl.float32) if bias_ptr is not None else 0.0
    group, word = tl.arange(0, GROUPS)[:, None, None], tl.arange(0, GROUPS * 16)
    first = read.to(tl.int64) * groups
    # Loaded as a matrix, the words pass through shared memory with no bank conflicts.
    words_tile, scales_tile = weight_q_ptr + first * 16 + word, as_int32(scales_ptr) + first + group
    x_tile = x_ptr + (row * groups + group) * 64 + tl.arange(0, 16)[:, None]
    ones = tl.full((GROUPS, COLUMNS, 16), 1, dtype)
    total = tl.zeros((GROUPS, COLUMNS, ROWS), tl.float32)
    # Only a loop's own `num_stages` also fetches the scales ahead.
    for start in tl.range(0, groups, GROUPS, num_stages=STAGES):
        real = group < groups - start
        words = tl.load(words_tile + start * 16, word < (groups - start) * 16, 0)
        words = words.reshape(COLUMNS, GROUPS, 16).permute(1, 0, 2)
        scale, offset = scale_and_offset(tl.load(scales_tile + start, real, 0))
        products, x_sum = tl.zeros_like(total), tl.zeros_like(total)
        for j in tl.static_range(4):
            x = tl.load(x_tile + start * 64 + 16 * j, real & (row < rows), 0.0)
            products = tl.dot(_as_floats(words, j, dtype), x, products)
            x_sum = tl.dot(ones, x, x_sum)
        total += scale * unit * products
        total += (offset - middle * scale) * x_sum
    out = tl.sum(total, 0) + bias
    tl.store(out_ptr + row * width + column, out.to(dtype), (row < rows) & (column < width))
