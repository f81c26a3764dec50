"""Attention with q/k norms and rotary positions, over one stream or over text and image."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from diffusers.models import attention_dispatch
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from optpipe.families.shared.blocks import BlockLayers
from optpipe.kernels.matmul.split_k import Partials
from optpipe.kernels.quant.fp8_rows import Fp8Rows
from optpipe.kernels.rotary import RotaryOptions
from optpipe.runtime.compat import attention_backend
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.join_linears import ADDED_QKV, QKV, project_into
from optpipe.transforms.quantize import attention as quantized

Rotary = tuple[Tensor, Tensor] | tuple[None, None]


class AttentionLayers(BlockLayers):
    def _attend_jointly(
        self, attention: Any, image: Any, text: Any, rotary: Rotary, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Both matmuls write into one buffer, text first, so the two are never concatenated."""
        x, y = (rows.values if isinstance(rows, Fp8Rows) else rows for rows in (image, text))
        text_tokens = y.shape[1]
        size = x.shape[0], text_tokens + x.shape[1], 3 * attention.inner_dim
        qkv = x.new_empty(size, dtype=image.dtype)
        project_into(attention, ADDED_QKV, text, qkv[:, :text_tokens])
        project_into(attention, QKV, image, qkv[:, text_tokens:])
        attended = self._attend(attention, qkv.chunk(3, -1), rotary, text_tokens, mask)
        return attended[:, text_tokens:], attended[:, :text_tokens]

    def _from_slice(self, layer: Any, x: Tensor) -> Partials:
        """A linear layer would first copy tokens that have gaps between their batches."""
        if x.is_contiguous() or not is_plain_linear(layer):
            return self.split_k(layer, x)
        return Partials(torch.bmm(x, layer.weight.t().expand(x.shape[0], -1, -1)), layer.bias)

    def _attend(
        self,
        attention: Any,
        qkv: Sequence[Tensor],
        rotary: Rotary,
        text_tokens: int = 0,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The first `text_tokens` have the added norms."""
        q, k, v = (part.unflatten(-1, (attention.heads, -1)) for part in qkv)
        options = RotaryOptions()
        if (norm := attention.norm_q) is not None:
            options = RotaryOptions(
                norm="rms",
                eps=norm.eps,
                query_weight=norm.weight,
                key_weight=attention.norm_k.weight,
                text_tokens=text_tokens,
                query_text_weight=attention.norm_added_q.weight if text_tokens else None,
                key_text_weight=attention.norm_added_k.weight if text_tokens else None,
            )
        fp8 = quantized.running() if mask is None and _is_native(attention) else None
        if fp8 and (attended := fp8.attend(attention, 0, q, k, v, *rotary, options)) is not None:
            return attended
        if norm is not None or rotary[0] is not None:
            q, k = self.ops.rotary(q, k, *rotary, *options)
        return self._softmax_attention(attention, q, k, v, mask)

    def _softmax_attention(
        self, attention: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """By the back end that the user chose, if the attention's processor takes one."""
        if mask is None and _is_native(attention):
            return self.ops.attention(q, k, v)
        backend = _backend_of(attention)
        return attention_dispatch.dispatch_attention_fn(q, k, v, mask, backend=backend).flatten(2)


def _backend_of(attention: Any) -> Any:
    return getattr(attention.processor, "_attention_backend", "native")


def _is_native(attention: Any) -> bool:
    return (_backend_of(attention) or attention_backend()) == "native"


def from_repeated(cos: Tensor, sin: Tensor) -> Rotary:
    """The kernel's tables, from ones that hold each angle twice."""
    return cos[..., ::2].float().contiguous(), sin[..., 1::2].float().contiguous()


def from_complex(turns: Tensor) -> Rotary:
    return turns.real.contiguous(), turns.imag.contiguous()


def unsupported_in_head_norm(attention: Any, *names: str) -> Iterator[str]:
    norms = [getattr(attention, f"norm_{name}") for name in names]
    if all(norm is None for norm in norms):
        return
    for norm in norms:
        if type(norm) not in (RMSNorm, nn.RMSNorm) or norm.weight is None or norm.eps is None:
            yield "q and k have another norm than a weighted RMS norm"
        if getattr(norm, "bias", None) is not None or norm.eps != norms[0].eps:
            yield "the norms of q and k have a bias, or differ in eps"


def unsupported_in_projections(attention: Any) -> Iterator[str]:
    if attention.fused_projections:
        yield "its projections were fused by diffusers (call unfuse_qkv_projections)"
