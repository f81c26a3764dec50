"""Convolutional residual blocks, channels-last, with each bias folded into the next kernel."""

from typing import Any

import torch
from torch import Tensor, nn

from optpipe.kernels import Operations


def residual_block(ops: Operations, block: Any, x: Tensor, time: Tensor | None = None) -> Tensor:
    """A `ResnetBlock2D`, before any rescaling. `time` is its projected [batch, channels] term."""
    h, offset = convolve(block.conv1, _norm_silu(ops, block.norm1, x))
    h, bias = convolve(block.conv2, _norm_silu(ops, block.norm2, h, _sum(offset, time)))
    if block.conv_shortcut is not None:
        x, shortcut_bias = convolve(block.conv_shortcut, x)
        bias = _sum(bias, shortcut_bias)
    return h + x if bias is None else ops.bias_residual(h, bias, x)


def convolve(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The layer's result, and a bias that is still to be added. An adapter adds its own."""
    if type(layer) is not nn.Conv2d:
        return layer(x), None
    return layer._conv_forward(x, layer.weight, None), layer.bias


def norm_arguments(norm: Any) -> tuple[Tensor, Tensor, int, float]:
    return norm.weight, norm.bias, norm.num_groups, norm.eps


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _norm_silu(ops: Operations, norm: Any, x: Tensor, offset: Tensor | None = None) -> Tensor:
    return ops.group_norm_silu(x, offset, *norm_arguments(norm))


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second
