"""The block of SD3 and FLUX (Esser et al., 2024): text and image have their own layers, and meet
in one attention. Text comes first in it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from diffusers.models.normalization import (
    AdaLayerNormContinuous,
    AdaLayerNormZero,
    AdaLayerNormZeroSingle,
    RMSNorm,
    SD35AdaLayerNormZeroX,
)
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.blocks import Stream, unsupported_in_feed_forward
from optpipe.families.shared.fused import unexpected_types
from optpipe.families.shared.prompted import Conditions, PromptedTransformer
from optpipe.kernels.matmul.split_k import Partials
from optpipe.kernels.rotary import RotaryOptions
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.join_linears import ADDED_QKV, QKV, layers_of, project_into, project_qkv

Modulation = dict[nn.Module, Tensor]
Rotary = tuple[Tensor, Tensor] | tuple[None, None]


class JointTransformer(PromptedTransformer):
    def _adaptive_norms(self) -> Iterator[Any]:
        for block in self.module.transformer_blocks:
            yield from (block.norm1, block.norm1_context)
        yield self.module.norm_out

    def _modulated(self) -> Iterator[tuple[nn.Module, int]]:
        return ((norm, norm.linear.out_features) for norm in self._adaptive_norms())

    def _modulate_by(self, embedding: Tensor) -> Tensor:
        condition = functional.silu(embedding)
        return torch.cat([norm.linear(condition) for norm in self._adaptive_norms()], 1)

    def _output_tokens(self, h: Tensor, conditions: Conditions) -> Tensor:
        model = self.module
        scale, shift = self._modulation(conditions)[model.norm_out].chunk(2, 1)
        return model.proj_out(self._norm(Stream(h), model.norm_out.norm, shift, scale)[1])

    def _joint_block(
        self,
        block: Any,
        image: Stream,
        text: Stream,
        modulation: Modulation,
        rotary: Rotary = (None, None),
    ) -> tuple[Stream, Stream]:
        attention, width = block.attn, image.h.shape[-1]
        own, added = modulation[block.norm1].split(width, 1), modulation[block.norm1_context]
        is_last = type(block.norm1_context) is AdaLayerNormContinuous
        added = added.split(width, 1)[::-1] if is_last else added.split(width, 1)
        h, x = self._norm(image, block.norm1.norm, *own[:2], *layers_of(attention, QKV))
        t, y = self._norm(
            text, block.norm1_context.norm, *added[:2], *layers_of(attention, ADDED_QKV)
        )

        text_tokens = t.shape[1]
        qkv = h.new_empty(h.shape[0], text_tokens + h.shape[1], 3 * attention.inner_dim)
        project_into(attention, ADDED_QKV, y, qkv[:, :text_tokens])
        project_into(attention, QKV, x, qkv[:, text_tokens:])
        attended = self._attend(attention, qkv.chunk(3, -1), rotary, text_tokens)

        image = Stream(
            h, (self._from_slice(attention.to_out[0], attended[:, text_tokens:]), own[2])
        )
        if type(block.norm1) is SD35AdaLayerNormZeroX:
            image = Stream(self._settle(image), self._attend_again(block, h, *own[6:]))
        image = self._add_feed_forward(image, block.norm2, block.ff, *own[3:6])
        if is_last:
            return image, Stream(t)
        text = Stream(
            t, (self._from_slice(attention.to_add_out, attended[:, :text_tokens]), added[2])
        )
        return image, self._add_feed_forward(
            text, block.norm2_context, block.ff_context, *added[3:]
        )

    def _from_slice(self, layer: Any, x: Tensor) -> Partials:
        """A linear layer would first copy tokens that have gaps between their batches."""
        if x.is_contiguous() or not is_plain_linear(layer):
            return self.split_k(layer, x)
        return Partials(torch.bmm(x, layer.weight.t().expand(x.shape[0], -1, -1)), layer.bias)

    def _attend_again(self, block: Any, h: Tensor, *modulation: Tensor) -> Any:
        """SD3.5's second attention, over the image alone."""
        attention, (shift, scale, gate) = block.attn2, modulation
        _, x = self._norm(Stream(h), block.norm1.norm, shift, scale, *layers_of(attention, QKV))
        attended = self._attend(attention, project_qkv(attention, x), (None, None))
        return self.split_k(attention.to_out[0], attended), gate

    def _attend(
        self,
        attention: Any,
        qkv: Sequence[Tensor],
        rotary: Rotary,
        text_tokens: int = 0,
        unread: int = 0,
    ) -> Tensor:
        """The first `text_tokens` have the added norms, and the first `unread` get no result."""
        q, k, v = (part.unflatten(-1, (attention.heads, -1)) for part in qkv)
        if attention.norm_q is not None:
            options = RotaryOptions(
                norm="rms",
                eps=attention.norm_q.eps,
                query_weight=attention.norm_q.weight,
                key_weight=attention.norm_k.weight,
                text_tokens=text_tokens,
                query_text_weight=attention.norm_added_q.weight if text_tokens else None,
                key_text_weight=attention.norm_added_k.weight if text_tokens else None,
            )
            q, k = self.ops.rotary(q, k, *rotary, *options)
        return self._softmax_attention(attention, q[:, unread:], k, v)

    def _softmax_attention(self, attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.ops.attention(q, k, v)


def unsupported_in_joint_block(block: Any) -> Iterator[str]:
    for norm in (block.norm1, block.norm1_context):
        yield from unsupported_in_adaptive_norm(norm)
    yield from unexpected_types((block.norm2, nn.LayerNorm), (block.attn.to_out[1], nn.Dropout))
    yield from unsupported_in_feed_forward(block, block.ff)
    if type(block.norm1_context) is not AdaLayerNormContinuous:
        yield from unexpected_types((block.norm2_context, nn.LayerNorm))
        yield from unsupported_in_feed_forward(block, block.ff_context)
    yield from unsupported_in_head_norm(block.attn, "q", "k", "added_q", "added_k")


def unsupported_in_adaptive_norm(norm: Any) -> Iterator[str]:
    kinds = AdaLayerNormZero, AdaLayerNormZeroSingle, AdaLayerNormContinuous, SD35AdaLayerNormZeroX
    if type(norm) not in kinds or getattr(norm, "emb", None) is not None:
        yield f"found {type(norm).__name__} in place of an adaptive norm"
    yield from unexpected_types((norm.norm, nn.LayerNorm), (norm.silu, nn.SiLU))


def unsupported_in_head_norm(attention: Any, *names: str) -> Iterator[str]:
    norms = [getattr(attention, f"norm_{name}") for name in names]
    if all(norm is None for norm in norms):
        return
    for norm in norms:
        if type(norm) not in (RMSNorm, nn.RMSNorm) or norm.weight is None or norm.eps is None:
            yield "q and k have another norm than a weighted RMS norm"
        if getattr(norm, "bias", None) is not None or norm.eps != norms[0].eps:
            yield "the norms of q and k have a bias, or differ in eps"
