"""fp8 attention with specialized warps, in Triton's Gluon dialect. Import it only for Hopper.

One warp copies tiles of k and v into a ring in shared memory. Three groups of four warps take 64
queries each, at their own pace, so that one's softmax runs during another's matmuls. Plain Triton
gets that overlap only from separate programs, which each read every tile.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from optpipe.kernels.attention.fp8_heads import TILE, Fp8Heads
from optpipe.kernels.attention.fp8_softmax import Constants, store, weigh
from optpipe.kernels.dispatch import blocks_needed, launch

GROUPS, ROWS = gl.constexpr(3), gl.constexpr(64)
_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton renamed it.


@gluon.jit
def _copy_tiles(keys: gl.tensor, values: gl.tensor, ring: gl.tuple, span: gl.tuple) -> None:
    key_tiles, value_tiles, filled, emptied = ring
    first, tiles = span
    STAGES: gl.constexpr = key_tiles.shape[0]
    for tile in range(tiles):
        stage = tile % STAGES
        mbarrier.wait(emptied.index(stage), (tile // STAGES & 1) ^ 1)
        done = filled.index(stage)
        mbarrier.expect(done, 2 * keys.block_type.nbytes)
        key_row = (first + tile) * key_tiles.shape[1]
        value_row = (first + tile) * value_tiles.shape[1]
        _load(keys, [key_row, 0], done, key_tiles.index(stage))
        _load(values, [value_row, 0], done, value_tiles.index(stage))


@gluon.jit
def _attend_to_tile(
    mixed: gl.tensor,
    state: gl.tuple,
    inputs: gl.tuple,
    tile: gl.tensor,
    real_keys: gl.tensor,
    C: gl.constexpr,
) -> gl.tuple:
    query, query_scale, ring, key_scale_ptr, value_scale_ptr = inputs
    key_tiles, value_tiles, filled, emptied = ring
    STAGES: gl.constexpr = key_tiles.shape[0]
    KEYS: gl.constexpr = key_tiles.shape[1]
    LAYOUT: gl.constexpr = mixed.type.layout
    key_scale, unit = gl.load(key_scale_ptr + tile), gl.load(value_scale_ptr + tile)
    stage, score = tile % STAGES, gl.zeros((ROWS, KEYS), gl.float32, LAYOUT)
    mbarrier.wait(filled.index(stage), tile // STAGES & 1)
    score = warpgroup_mma(query, key_tiles.index(stage).permute((1, 0)), score, use_acc=False)
    if real_keys is not None:
        is_real = gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))[None, :] < real_keys
        score = gl.where(is_real, score, float("-inf"))
    weight, rescale, state = weigh(score, query_scale * key_scale, unit, state, C)
    weight = gl.convert_layout(weight, gl.DotOperandLayout(0, LAYOUT, 4), assert_trivial=True)
    values = value_tiles.index(stage).permute((1, 0))
    added = warpgroup_mma(weight, values, gl.zeros_like(mixed), use_acc=False)
    mbarrier.arrive(emptied.index(stage))
    return gl.fma(mixed, rescale, added), state


@gluon.jit
def _attend(GROUP: gl.constexpr, shared: gl.tuple, place: gl.tuple, C: gl.constexpr) -> None:
    queries, loaded, ring, scale_ptr, out_ptr = shared
    head, first, first_row, tokens, all_tiles = place
    KEYS: gl.constexpr = ring[0].shape[1]
    COLUMNS: gl.constexpr = ring[0].shape[2]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 32])
    first_row, scale_ptr = first_row + GROUP * ROWS, scale_ptr + first
    query_scale = gl.load(scale_ptr + first_row // KEYS) * C.log2_scale
    scales = scale_ptr + all_tiles, scale_ptr + 2 * all_tiles
    inputs = queries.index(GROUP), query_scale, ring, scales[0], scales[1]

    lowest = gl.full((ROWS,), float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
    state = gl.zeros_like(lowest), lowest, lowest, gl.to_tensor(1.0)
    mixed, whole = gl.zeros((ROWS, COLUMNS), gl.float32, LAYOUT), tokens // KEYS
    mbarrier.wait(loaded, 0)
    for tile in range(whole):
        mixed, state = _attend_to_tile(mixed, state, inputs, tile, None, C)
    if tokens % KEYS != 0:
        mixed, state = _attend_to_tile(mixed, state, inputs, whole, tokens % KEYS, C)

    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    store(out_ptr, mixed, state, (head, row, column, tokens), C)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(barriers.index(n), count=ARRIVALS)
    return barriers


@gluon.jit
def _slots(source: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [COUNT, source.block_shape[0], source.block_shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit(do_not_specialize=["tokens", "all_tiles"])
def _fp8_hopper_program(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    scale_ptr: gl.tensor,
    out_ptr: gl.tensor,
    tokens: int,
    all_tiles: int,
    C: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = keys.block_shape[0]
    programs, tiles = gl.cdiv(tokens, GROUPS * ROWS), gl.cdiv(tokens, KEYS)
    head, first_row = gl.program_id(0) // programs, gl.program_id(0) % programs * GROUPS * ROWS
    first = head * tiles

    query_tiles, loaded = _slots(queries, GROUPS), _barriers(1, 1).index(0)
    filled, emptied = _barriers(STAGES, 1), _barriers(STAGES, GROUPS)
    ring = _slots(keys, STAGES), _slots(values, STAGES), filled, emptied
    mbarrier.expect(loaded, GROUPS * queries.block_type.nbytes)
    for group in gl.static_range(GROUPS):
        row = first * KEYS + first_row + group * ROWS
        _load(queries, [row, 0], loaded, query_tiles.index(group))

    shared = query_tiles, loaded, ring, scale_ptr, out_ptr
    place = head, first, first_row, tokens, all_tiles
    gl.warp_specialize(
        [
            (_attend, (0, shared, place, C)),
            (_attend, (1, shared, place, C)),
            (_attend, (2, shared, place, C)),
            (_copy_tiles, (keys, values, ring, (first, tiles))),
        ],
        [4, 4, 1],
        [160, 160, 24],  # Registers. The first group gets what is left.
    )


def _descriptor(tiles: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout.get_default_for([rows, columns], gl.float8e4nv)
    return TensorDescriptor.from_tensor(tiles.view(-1, columns), [rows, columns], layout)


def attend(heads: Fp8Heads, out: torch.Tensor, stages: int, constants: Constants) -> None:
    (q, k, v), scales = heads
    tokens, columns = out.shape[1], q.shape[-1]
    launch(
        _fp8_hopper_program,
        (q.shape[0] * q.shape[1] * blocks_needed(tokens, GROUPS.value * ROWS.value),),
        _descriptor(q, ROWS.value, columns),
        _descriptor(k, TILE, columns),
        _descriptor(v, columns, TILE),
        *(scales, out, tokens, scales.numel() // 3),
        C=constants,
        STAGES=stages,
        num_warps=4,
    )
