"""Causal attention by PyTorch's own kernels, chosen so that a new length costs nothing.

Left to itself, PyTorch picks cuDNN on Hopper, which builds a plan for every length that it meets.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

MAX_SCORES = 2**26  # That exist at once, where no fused kernel computes them.
_MASK_ALIGNMENT = 16


class AttentionOptions(NamedTuple):
    window: int | None = None
    """A token sees so many keys at most, its own among them."""
    soft_cap: float | None = None
    """Scores become cap * tanh(score / cap). transformers' sdpa attention ignores a model's cap."""
    sinks: Tensor | None = None
    """For each head, one more score in the softmax, which belongs to no value."""

    @property
    def is_softmax(self) -> bool:
        return self.soft_cap is None and self.sinks is None


SOFTMAX = AttentionOptions()


def as_bias(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A boolean or additive mask, as an additive one whose rows are aligned."""
    if mask is None:
        return None
    keys = mask.shape[-1]
    bias = mask.new_zeros(*mask.shape[:-1], keys + -keys % _MASK_ALIGNMENT, dtype=dtype)[..., :keys]
    return bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)


def attend_plainly(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, options: AttentionOptions
) -> Tensor:
    """With the scores written out. `mask` is boolean or additive, and holds any window."""
    (batch, heads, tokens, _), (_, key_heads, keys, _) = query.shape, key.shape
    scores = query.reshape(batch, key_heads, -1, key.shape[3]) @ key.mT
    exact = torch.promote_types(query.dtype, torch.float32)
    scores = scores.view(batch, heads, tokens, keys).to(exact) * scale
    if options.soft_cap is not None:
        scores = (scores / options.soft_cap).tanh() * options.soft_cap
    scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    log_total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        log_total = log_total.logaddexp(options.sinks.to(exact)[:, None, None])
    weights = (scores - log_total.clamp(min=torch.finfo(exact).min)).exp()  # Padding sees no key.
    out = weights.to(value.dtype).view(batch, key_heads, -1, keys) @ value
    return out.view(batch, heads, tokens, -1)


def _causal_bias(query: Tensor, keys: int, window: int | None) -> Tensor | None:
    """The queries are the last of the keys' tokens."""
    tokens = query.shape[2]
    visible = query.new_ones(1, 1, tokens, keys, dtype=torch.bool).tril(keys - tokens)
    return as_bias(visible.triu(keys - tokens - (window or keys) + 1), query.dtype)


def prefill_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    options: AttentionOptions = SOFTMAX,
) -> Tensor:
    """All are [batch, heads, tokens, head size].

    With no `bias`, the mask is causal, within any window. A `bias` is the whole mask.
    """
    (batch, heads, tokens, _), keys = query.shape, key.shape[2]
    is_plain = options.is_softmax and keys <= (options.window or keys)
    if bias is None and not (is_plain and tokens in (1, keys)):
        bias = _causal_bias(query, keys, options.window)
    if bias is None or options.is_softmax:
        return _fused_attention(query, key, value, bias, scale)
    step = max(MAX_SCORES // (batch * heads * keys), 1)
    parts = zip(query.split(step, 2), bias.split(step, 2), strict=True)
    return torch.cat([attend_plainly(q, key, value, b, scale, options) for q, b in parts], 2)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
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
