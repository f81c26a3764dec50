"""Causal attention by PyTorch's own kernels, chosen so that a new length costs nothing.

Left to itself, PyTorch picks cuDNN on Hopper, which builds a plan for every length that it meets.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

_MASK_ALIGNMENT = 16


def as_bias(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A boolean or additive mask, as an additive one whose rows are aligned."""
    if mask is None:
        return None
    keys = mask.shape[-1]
    bias = mask.new_zeros(*mask.shape[:-1], keys + -keys % _MASK_ALIGNMENT, dtype=dtype)[..., :keys]
    return bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)


def prefill_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """All are [batch, heads, tokens, head size]. With no `bias`, the mask is causal."""
    causal, aten = bias is None and query.shape[2] > 1, torch.ops.aten
    if query.is_cuda and query.shape[3] % 8 == 0:
        if cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, bias, 0, causal, True)):
            return aten._scaled_dot_product_flash_attention(
                query, key, value, is_causal=causal, scale=scale
            )[0]
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        asked = cuda.SDPAParams(query, key, value, bias, 0, causal, False)
        if cuda.can_use_efficient_attention(asked):
            bias = bias if bias is None else bias.expand(*query.shape[:3], key.shape[2])
            return aten._scaled_dot_product_efficient_attention(
                query, key, value, bias, False, is_causal=causal, scale=scale
            )[0]
    return functional.scaled_dot_product_attention(
        query, key, value, bias, is_causal=causal, scale=scale, enable_gqa=True
    )
