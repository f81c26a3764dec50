"""What every fp8 attention program does with a tile of scores, and with its result.

It differs from a 16-bit flash loop in two ways, neither of which adds work for each score:

- Tensor cores keep only about 14 bits of an fp8 matmul's running sum, and would drop a late key's
  share altogether. So each tile of keys is summed from zero, and added to a float32 total.
- A tile's weights are taken relative to its own greatest, not to the greatest so far. Or else a
  few strong keys would flush thousands of weak ones to zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from optpipe.kernels.attention.fp8_heads import as_operand
from optpipe.kernels.dispatch import jit, tl


class Constants(NamedTuple):
    """Known at compile time. Scores are in powers of two."""

    heads: int
    size: int
    log2_scale: float
    largest: float
    top_weight: float = 8.0
    """A tile's greatest. e4m3 holds it exactly, and 17 powers below."""
    max_drop: float = 24.0
    """How far below the peak so far a tile's weights are still scaled up."""
    max_factor: float = 0.25
    """Of raw scores. Beyond it they would round by whole powers, and overflow."""


def constants_for(query: torch.Tensor) -> Constants:
    *_, heads, size = query.shape
    return Constants(heads, size, math.log2(math.e) / math.sqrt(size), torch.finfo(query.dtype).max)


@jit
def weigh(
    score: tl.tensor, scale: tl.tensor, new_unit: tl.tensor, state: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """The weights in e4m3, what the values mixed so far must be scaled by, and the next state.

    `total` is in units of 2 ** `level`, and the mixed values in those of `unit` too.
    """
    total, peak, level, unit = state
    factor = tl.minimum(scale, C.max_factor)
    top = tl.maximum(tl.max(score, 1) * factor, peak - C.max_drop)
    new_level = top - C.top_weight
    weight = tl.exp2(score * factor - new_level[:, None])
    shrink = tl.exp2(level - new_level)
    state = total * shrink + tl.sum(weight, 1), tl.maximum(peak, top), new_level, new_unit
    return as_operand(weight.to(tl.float8e4nv)), (shrink * (unit / new_unit))[:, None], state


@jit
def store(
    out_ptr: tl.tensor, mixed: tl.tensor, state: tl.tuple, place: tl.tuple, C: tl.constexpr
) -> None:
    total, _, _, unit = state
    head, row, column, tokens = place
    # Weights that were rounded up could take float16's largest value to infinity.
    out = tl.clamp(mixed * (unit / total)[:, None], -C.largest, C.largest, tl.PropagateNan.ALL)
    out_ptr += (((head // C.heads).to(tl.int64) * tokens + row) * C.heads + head % C.heads) * C.size
    tl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty), (row < tokens) & (column < C.size))
