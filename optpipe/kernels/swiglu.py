"""SiLU(gate)·up or GELU(gate)·up in one pass.

Both are [batch, tokens, width] views, such as a joined matmul's halves.
"""

from __future__ import annotations

from functools import partial

from torch import Tensor
from torch.nn import functional

from optpipe.kernels.activations import tanh_gelu
from optpipe.kernels.dispatch import (
    FLOAT_DTYPES,
    Kernel,
    blocks_needed,
    jit,
    launch,
    power_of_two_above,
    tl,
)

MAX_BLOCK = 16384  # Up to this width, one program holds a whole row.
COLUMNS_PER_WARP = 512
GEGLU_BLOCK = 1024  # UNets' widths are 5 times a power of two: a whole row would idle many lanes.


def _reference(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _geglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate) * up


def _tanh_geglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def _supports(gate: Tensor, up: Tensor) -> bool:
    return (
        gate.dtype in FLOAT_DTYPES
        and gate.ndim == 3
        and (up.shape, up.stride(), up.dtype) == (gate.shape, gate.stride(), gate.dtype)
        and gate.stride(2) == 1
    )


@jit(do_not_specialize=["tokens"])
def _swiglu_program(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    batch_stride: int,
    token_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    start = (row // tokens).to(tl.int64) * batch_stride + (row % tokens).to(tl.int64) * token_stride
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_ptr + start + column, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + start + column, inside, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        out = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "gelu":
        out = gate * (0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)) * up
    else:
        out = tanh_gelu(gate) * up
    tl.store(out_ptr + row.to(tl.int64) * WIDTH + column, out.to(out_ptr.dtype.element_ty), inside)


def _launch(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    batch, tokens, width = gate.shape
    out = gate.new_empty(gate.shape)
    block = min(power_of_two_above(width), MAX_BLOCK if activation == "silu" else GEGLU_BLOCK)
    launch(
        _swiglu_program,
        (batch * tokens, blocks_needed(width, block)),
        *(gate, up, out, tokens),
        *gate.stride()[:2],
        WIDTH=width,
        BLOCK=block,
        ACTIVATION=activation,
        num_warps=min(max(block // COLUMNS_PER_WARP, 1), 16),
    )
    return out


swiglu = Kernel("swiglu", _reference, _supports, _launch)
geglu = Kernel("geglu", _geglu_reference, _supports, partial(_launch, activation="gelu"))
tanh_geglu = Kernel(
    "tanh_geglu", _tanh_geglu_reference, _supports, partial(_launch, activation="tanh_gelu")
)
