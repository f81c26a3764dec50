"""A matmul that applies its epilogue as it stores, where that beats the library's."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optpipe.kernels.autotune import Autotuner, Candidate, per_layout
from optpipe.kernels.dispatch import Kernel, blocks_needed, jit, launch, shared_memory, tl
from optpipe.kernels.matmul.epilogue import (
    PLACE,
    ROW,
    VARYING,
    Epilogue,
    after_library,
    apply_steps,
    locate,
    reference,
)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"triton {self.rows}x{self.columns}x{self.depth} in {self.stages} stages"


# Two programs with 3 stages share a multiprocessor, so one multiplies while the other stores.
TILINGS = (
    Tiling(128, 128, 64, warps=8, stages=3),
    Tiling(128, 128, 64, warps=8, stages=6),
    Tiling(64, 128, 64, warps=4, stages=4),
    Tiling(64, 64, 64, warps=4, stages=6),
)
CACHED_ELEMENTS = 2**23  # A larger `b` is read once: programs that run together share its columns.


def _supports(a: Tensor, b: Tensor, operands: list[Tensor], *_: Any) -> bool:
    # Triton's interpreter multiplies bfloat16 wrongly.
    dtypes = (torch.float16, torch.bfloat16) if a.is_cuda else (torch.float16,)
    return (
        a.dtype in dtypes
        and 2 <= b.ndim <= a.ndim <= 3
        and b.shape[:-2] in ((), a.shape[:-2])
        and all(tensor.dtype == a.dtype and tensor.device == a.device for tensor in (b, *operands))
        and 0 < a.numel() // a.shape[-1] * b.shape[-1] < 2**30
        and all(map(_has_small_offsets, (a, b, *operands)))
    )


def _has_small_offsets(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() < 2**32 and tensor.numel() < 2**31


@jit
def _multiply_tile(
    a_rows: tl.tensor,
    b_columns: tl.tensor,
    real_row: tl.tensor,
    real_column: tl.tensor,
    DEPTH: tl.constexpr,
    B_STRIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """The float32 products of some rows with some columns, given where each starts."""
    total = tl.zeros((a_rows.shape[0], b_columns.shape[0]), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        real = (k < DEPTH) | (DEPTH % STEP == 0)
        a = tl.load(a_rows[:, None] + k[None, :], real_row[:, None] & real[None, :], 0.0)
        place = b_columns[None, :] + k[:, None] * B_STRIDE
        total = tl.dot(a, tl.load(place, real[:, None] & real_column[None, :], 0.0), total)
    return total


@jit(do_not_specialize=VARYING)
def _matmul_program(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    operands: tl.tuple,
    operand_strides: tl.tuple,
    batches: int,
    rows: int,
    batch_stride: int,
    row_stride: int,
    group_stride: int,
    place_stride: int,
    STEPS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    INNER: tl.constexpr,
    ALIGN: tl.constexpr,
    DEPTH: tl.constexpr,
    B_STRIDES: tl.constexpr,
    TILE: tl.constexpr,
    DOWN_FIRST: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = GROUPS * GROUP_SIZE
    tile = tl.program_id(0)
    tl.assume(tile >= 0)
    tl.assume(rows > 0)
    down, across = tl.cdiv(rows, TILE[0]), tl.cdiv(COLUMNS, TILE[1])
    if DOWN_FIRST:
        row_tile, column_tile = tile % down, tile // down % across
    else:
        row_tile, column_tile = tile // across % down, tile % across
    batch = tile // across // down
    row = row_tile * TILE[0] + tl.arange(0, TILE[0])
    column = column_tile * TILE[1] + tl.arange(0, TILE[1])
    row_offset, real_row = locate(row, rows, row_stride, INNER == 1, ALIGN)
    real_column = (column < COLUMNS) | (COLUMNS % TILE[1] == 0)

    a_rows = a_ptr + (batch * rows + row) * DEPTH
    b_columns = b_ptr + batch * B_STRIDES[0] + column * B_STRIDES[2]
    x = _multiply_tile(a_rows, b_columns, real_row, real_column, DEPTH, B_STRIDES[1], TILE[2])
    x = apply_steps(x, batch, row, column, real_row, real_column, operands, operand_strides, STEPS)

    # After a remainder by an odd number, Triton would not know that the places are consecutive.
    group, place = (column // GROUP_SIZE, column % GROUP_SIZE) if GROUPS > 1 else (0, column)
    group_offset, _ = locate(group, GROUPS, group_stride, False, ALIGN)
    place_offset, _ = locate(place, GROUP_SIZE, place_stride, INNER == 3, ALIGN)
    out_ptr += tl.multiple_of(batch * batch_stride, ALIGN)
    tl.store(
        out_ptr + row_offset[:, None] + (group_offset + place_offset)[None, :],
        x.to(out_ptr.dtype.element_ty),
        real_row[:, None] & real_column[None, :],
    )


def _fused(
    tiling: Tiling, epilogue: Epilogue, b: Tensor, a: Tensor, operands: list[Tensor]
) -> Tensor:
    batches, rows, *_ = epilogue.layout.sizes
    out = a.new_empty(epilogue.layout.shape)
    tiles = blocks_needed(rows, tiling.rows) * blocks_needed(b.shape[-1], tiling.columns)
    launch(
        _matmul_program,
        (batches * tiles,),
        *(a.contiguous(), b, out, tuple(operands)),
        **epilogue.arguments,
        DEPTH=a.shape[-1],
        B_STRIDES=(0, *b.stride())[-3:],
        TILE=tiling[:3],
        DOWN_FIRST=b.shape[-2:].numel() > CACHED_ELEMENTS,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def _with_library_epilogue(is_gelu: bool, b: Tensor, a: Tensor, operands: list[Tensor]) -> Tensor:
    out = torch._addmm_activation(operands[0], a.flatten(0, -2), b, use_gelu=is_gelu)
    return out.unflatten(0, a.shape[:-1])


@per_layout
def autotuner(
    a: Tensor, b: Tensor, operands: list[Tensor], steps: str, group_size: int, order: list[int]
) -> Autotuner:
    """Each of its candidates takes `b`, `a` and `operands`."""
    shape = *a.shape[:-1], b.shape[-1]
    epilogue = Epilogue(shape, operands, steps, group_size, order, may_stack=b.ndim == 2)
    candidates: dict[str, Candidate] = {}
    is_layer = b.ndim == 2 and not group_size and order == sorted(order)
    # Off CUDA that operator computes the erf form of GELU.
    is_in_library = a.is_cuda and steps in ("add gelu_tanh", "add relu")
    if is_layer and is_in_library and operands[0].shape == shape[-1:]:
        candidates["cublas"] = partial(_with_library_epilogue, "gelu" in steps)
    candidates["cublas and a kernel"] = partial(after_library, epilogue)
    # A tile holds one batch and few groups, so it has no runs to store along those axes.
    if epilogue.layout.inner in (ROW, PLACE):
        for tiling in TILINGS:
            stage = (tiling.rows + tiling.columns) * tiling.depth * a.itemsize
            if tiling.stages * stage < shared_memory(a.device):
                candidates[str(tiling)] = partial(_fused, tiling, epilogue)
    site = (
        f"{b.dtype} matmul by {tuple(b.shape[-2:])} with strides {b.stride()}, "
        f"{epilogue.description}, in groups of {group_size} and order {order}"
    )
    return Autotuner(site, a.numel() // a.shape[-1], candidates)


def _launch(a: Tensor, b: Tensor, operands: list[Tensor], *rest: Any) -> Tensor:
    return autotuner(a, b, operands, *rest)(b, a, operands)


matmul_epilogue = Kernel("matmul_epilogue", reference, _supports, _launch)
