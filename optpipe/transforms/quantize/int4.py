"""The int4 format: 4-bit weights in groups of 64, multiplied by activations as they are.

Plain rounding spreads a group's 16 levels from its least weight to its greatest. `encode` tries
four spreads, refits each by weighted least squares, and keeps the one with the least error.
"""

from itertools import product

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from optpipe.kernels.quant import int4_weights
from optpipe.kernels.quant.in_chunks import CPU_CHUNK
from optpipe.kernels.quant.int4_linear import TILINGS, int4_linear
from optpipe.kernels.quant.int4_weights import GROUP, nearest_levels
from optpipe.transforms.quantize.layers import Layout, QuantizedLayer, QuantizedLinear

CLIPPINGS = (0, 0.5)
"""How far past the last level a group's extreme weight may start, in plain rounding's steps."""
TINY = 1e-30


def plain_rounding(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's scale and offset."""
    least, greatest = groups.aminmax(dim=-1, keepdim=True)
    scale = (greatest / 15 - least / 15).clamp_min(TINY)
    return scale, least + 8 * scale


def importance(groups: Tensor) -> Tensor:
    """Of each input, as a share of its group's.

    An error counts by the size of the activation that meets it. With no calibration, the weights
    must tell: training leaves unusually small weights on large inputs, as SINQ (Müller et al.,
    2025) observes, and unusually large ones on inputs that matter.
    """
    squares = (groups / groups.abs().amax((1, 2), keepdim=True)).square_()
    squares.div_(squares.mean((1, 2), keepdim=True)).nan_to_num_(1)
    power = (squares.sum(0) + 1) / (len(squares) + 1)  # 1 is usual. Few rows say little.
    unusual = (power + 1 / power).clamp_max(100).square()
    return unusual / unusual.sum(-1, keepdim=True)


def fit(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's scale and offset."""
    shares = importance(groups)
    rows = max(CPU_CHUNK // shares.numel(), 1) if groups.is_cpu else len(groups)
    scales, offsets = zip(*(_fit_rows(part, shares) for part in groups.split(rows)), strict=True)
    return torch.cat(scales), torch.cat(offsets)


def _fit_rows(groups: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    def mean(values: Tensor) -> Tensor:
        return (values * shares).sum(-1, keepdim=True)

    plain_scale, plain_offset = plain_rounding(groups)
    steps = (groups - plain_offset).div_(plain_scale)  # From -8 to 7, so no square overflows.
    middle = mean(steps)
    steps -= middle
    fits = []
    for below, above in product(CLIPPINGS, repeat=2):
        scale = 1 - (below + above) / 15
        levels = nearest_levels(steps, scale, below - 8 + 8 * scale - middle)
        mean_level = mean(levels)
        levels -= mean_level
        covariance = mean(levels * steps)
        slope = covariance / mean(levels.square_()).clamp_min(TINY)
        fits.append(torch.stack([slope * covariance, slope, middle - slope * mean_level]))
    explained, slopes, intercepts = torch.stack(fits, dim=1)
    best = explained.argmax(0, keepdim=True)
    slope, intercept = slopes.gather(0, best)[0], intercepts.gather(0, best)[0]
    return (slope * plain_scale).clamp_min(TINY), plain_offset + intercept * plain_scale


class Int4Layer(QuantizedLayer):
    row_counts = (*TILINGS,)

    @classmethod
    def layout(cls, outputs: int, inputs: int) -> Layout:
        return {
            "weight_q": ((outputs, inputs // 4), torch.int16),
            "scales": ((outputs, inputs // GROUP, 2), torch.bfloat16),
        }

    @staticmethod
    def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
        groups = weight.float().contiguous().unflatten(1, (-1, GROUP))
        return int4_weights.pack(groups, *fit(groups))

    @staticmethod
    def decode(weight_q: Tensor, scales: Tensor) -> Tensor:
        return int4_weights.dequantize(weight_q, scales, torch.float32)

    @staticmethod
    def matmul(
        x: Tensor, weight_q: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return int4_linear(x.to(dtype), weight_q, scales, bias)

    @staticmethod
    def why_not_for(outputs: int, inputs: int) -> str | None:
        return f"not a multiple of {GROUP} in input width" if inputs % GROUP else None


class Int4Linear(Int4Layer, QuantizedLinear):  # type: ignore[override]
    pass


class Int4Conv1D(Int4Layer, Conv1D):
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""

    stock = Conv1D

    @staticmethod
    def orient(matrix: Tensor) -> Tensor:
        return matrix.t()
