"""A linear layer as split-K partials, for a norm kernel to add up.

With few rows and a narrow result, a matmul has too few tiles for the GPU. Splitting its depth
makes more, and the sum costs nothing in a kernel that reads the result anyway.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.autotune import Autotuner, per_layout
from optpipe.kernels.dispatch import blocks_needed

TILE = 128
MIN_DEPTH = 1024


class Partials(NamedTuple):
    """Split-K partials: a layer's result is the total of the `sums`, and of any `bias`."""

    sums: Tensor
    """[..., splits * width]"""
    bias: Tensor | None = None


def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Partials:
    return Partials(functional.linear(x, weight, bias))


def split_k_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Partials:
    rows = x.numel() // x.shape[-1]
    if torch.compiler.is_dynamo_compiling() or x.itemsize != 2 or not can_split(rows, weight, 2):
        return reference(x, weight, bias)
    if torch.compiler.is_compiling():  # A graph cannot wait for a timing to know its shapes.
        return Partials(_operator(x, weight), bias)
    return _autotuner(x, weight, bias)(weight, x, bias)


@cache
def multiprocessors(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 0


def can_split(rows: int, weight: Tensor, splits: int) -> bool:
    """Whether the GPU has room for all the splits' tiles at once, at the fewest rows allowed."""
    width, depth = weight.shape
    most_rows = multiprocessors(weight.device) // (splits * blocks_needed(width, TILE)) * TILE
    if depth < MIN_DEPTH or depth % (splits * 64) or not weight.is_contiguous():
        return False
    if isinstance(rows, int):
        return 0 < rows <= most_rows
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not statically_known_true(rows > most_rows)


def in_halves(x: Tensor, weight: Tensor) -> Tensor:
    width, depth = weight.shape
    out = x.new_empty(*x.shape[:-1], 2 * width)
    torch.bmm(
        x.reshape(-1, 2, depth // 2).transpose(0, 1),
        weight.view(width, 2, depth // 2).permute(1, 2, 0),
        out=out.view(-1, 2, width).transpose(0, 1),
    )
    return out


@per_layout
def _autotuner(x: Tensor, weight: Tensor, bias: Tensor | None) -> Autotuner:
    candidates = {
        "cublas": lambda weight, x, bias: reference(x, weight, bias),
        "cublas in halves": lambda weight, x, bias: Partials(in_halves(x, weight), bias),
    }
    return Autotuner(f"{x.dtype} layer {tuple(weight.shape)}", x.numel() // x.shape[-1], candidates)


_operator = torch.library.custom_op("optpipe::linear_halves", in_halves, mutates_args=())
_operator.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], 2 * weight.shape[0]))
