"""A linear layer on int4 weights: which program runs for how many rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from optpipe.kernels.autotune import Autotuner, Candidate, per_layout
from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel, blocks_needed, launch, shared_memory, tl
from optpipe.kernels.quant.in_chunks import in_chunks
from optpipe.kernels.quant.int4_programs import gemv_program, tile_program
from optpipe.kernels.quant.int4_weights import GROUP, dequantize, dequantize_in_triton


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    groups: int
    """In one step along the depth."""
    warps: int
    stages: int = 1
    """With one, the GEMV runs. With more, the tile matmul on tensor cores."""

    def __post_init__(self) -> None:
        # A pipelined tile of one row gave wrong results on an H200, though not in the interpreter.
        if (self.rows == 1) != (self.stages == 1):
            raise ValueError(f"{self}: only the GEMV takes one row, and it has one stage")

    def __str__(self) -> str:
        size = f"{self.rows}x{self.columns}x{self.groups * GROUP}"
        return f"triton {size}, {self.warps} warps, {self.stages} stages"

    @property
    def shared_bytes(self) -> int:
        group = self.columns * (GROUP // 2 + 4) + self.rows * GROUP * 2
        return (self.stages - 1) * self.groups * group


TILINGS = {
    1: (Tiling(1, 4, 32, warps=2), Tiling(2, 32, 8, warps=4, stages=4)),
    8: (Tiling(8, 32, 8, warps=4, stages=5),),
    16: (Tiling(16, 32, 8, warps=4, stages=4),),
    128: (Tiling(16, 32, 8, warps=4, stages=4),),
}
"""By the most rows that they take. Each costs a compilation on first use."""
FEW_ROWS = 16
"""Up to here, dequantizing the whole weight first cannot win: it moves eight times the bytes."""


def reference(x: Tensor, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    # Most CPUs have no fast 16-bit matmul.
    return in_chunks(dequantize, weight_q, x.float() if x.is_cpu else x, scales, bias).to(x.dtype)


def _supports(x: Tensor, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> bool:
    layer = (weight_q, scales) if bias is None else (weight_q, scales, bias)
    return (
        x.dtype in FLOAT_DTYPES
        and (x.is_cuda or x.dtype != torch.bfloat16)  # Triton's interpreter gets that wrong.
        and x.shape[-1] == 4 * weight_q.shape[1]
        and scales.dtype == torch.bfloat16
        and all(tensor.is_contiguous() and tensor.device == x.device for tensor in layer)
    )


def in_tiles(
    tiling: Tiling, weight_q: Tensor, x: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    width, groups, _ = scales.shape
    out, rows = x.new_empty(*x.shape[:-1], width), x.numel() // x.shape[-1]
    tile = {"rows": rows, "ROWS": tiling.rows, "STAGES": tiling.stages} if tiling.stages > 1 else {}
    launch(
        tile_program if tile else gemv_program,
        (blocks_needed(rows, tiling.rows) * blocks_needed(width, tiling.columns),),
        *(x, weight_q, scales, bias, out, width),
        groups if x.is_cuda else tl.constexpr(groups),  # The interpreter loops only to constants.
        **tile,
        COLUMNS=tiling.columns,
        GROUPS=tiling.groups,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@per_layout
def autotuner(x: Tensor, weight_q: Tensor) -> Autotuner:
    """Each of its candidates takes `weight_q`, `x`, `scales` and `bias`."""
    rows = x.numel() // x.shape[-1]
    tilings = [
        tiling
        for tiling in next((each for most, each in TILINGS.items() if rows <= most), ())
        if tiling.stages == 1
        or (x.itemsize == 2 and tiling.shared_bytes <= shared_memory(x.device))
    ]
    candidates: dict[str, Candidate] = {}
    if rows > FEW_ROWS or not tilings:
        candidates["cublas"] = partial(in_chunks, dequantize_in_triton)
    candidates |= {str(tiling): partial(in_tiles, tiling) for tiling in tilings}
    return Autotuner(f"{x.dtype} by int4 layer {tuple(weight_q.shape)}", rows, candidates)


def _launch(x: Tensor, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_contiguous() or x.data_ptr() % 16:  # Loads are of 16 bytes.
        x = x.clone(memory_format=torch.contiguous_format)
    return autotuner(x, weight_q)(weight_q, x, scales, bias)


int4_linear = Kernel("int4_linear", reference, _supports, _launch)
