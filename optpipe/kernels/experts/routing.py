"""Each token's top k experts, and their shares of a softmax over [tokens, experts] logits.

With `normalize`, the softmax is over the chosen experts alone. Of equal logits, the kernel takes
the first.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel, jit, launch, power_of_two_above, tl
from optpipe.kernels.first_use import checked_on_first_use

MAX_EXPERTS = 1024  # One warp holds a token's logits.


def reference(
    logits: Tensor, top_k: int, normalize: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    top, chosen = logits.float().topk(top_k)
    shares = top.softmax(-1) if normalize else logits.float().softmax(-1).gather(-1, chosen)
    return shares.to(dtype), chosen


def _supports(logits: Tensor, top_k: int, normalize: bool, dtype: torch.dtype) -> bool:
    return (
        logits.dtype in FLOAT_DTYPES
        and logits.ndim == 2
        and logits.is_contiguous()
        and 0 < top_k <= logits.shape[1] <= MAX_EXPERTS
    )


@jit
def _top_k_program(
    logits_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    logits = logits.to(tl.float32)
    # Integers in the floats' order. A warp reduces them in one instruction, and NaN has a rank too.
    TAKEN: tl.constexpr = -(2**31)
    bits = logits.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    keys = tl.where(expert < EXPERTS, keys, TAKEN)
    rank = tl.full((BLOCK,), TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        is_next = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK))
        rank, keys = tl.where(is_next, place, rank), tl.where(is_next, TAKEN, keys)
    odds, is_chosen = tl.exp(logits - tl.max(logits)), rank < TOP_K
    shares = odds / tl.sum(odds * is_chosen if NORMALIZE else odds)
    tl.store(shares_ptr + token * TOP_K + rank, shares.to(shares_ptr.dtype.element_ty), is_chosen)
    tl.store(chosen_ptr + token * TOP_K + rank, expert.to(tl.int64), is_chosen)


def _launch(
    logits: Tensor, top_k: int, normalize: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    shares = logits.new_empty(tokens, top_k, dtype=dtype)
    chosen = logits.new_empty(tokens, top_k, dtype=torch.int64)
    launch(
        _top_k_program,
        (tokens,),
        *(logits, shares, chosen),
        EXPERTS=experts,
        BLOCK=power_of_two_above(experts),
        TOP_K=top_k,
        NORMALIZE=normalize,
        num_warps=1,
    )
    return shares, chosen


def _but_for_ties(result: tuple[Tensor, Tensor], logits: Tensor, *_: Any) -> list[Tensor]:
    shares, chosen = result
    return [shares, logits.gather(1, chosen.clamp(0, logits.shape[1] - 1))]


top_experts = checked_on_first_use(
    Kernel("top_experts", reference, _supports, _launch),
    lambda logits, *options: (logits.shape[1], *options),
    _but_for_ties,
)
