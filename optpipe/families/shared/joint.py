"""The block of SD3 and FLUX (Esser et al., 2024): text and image have their own layers, and meet
in one attention. Text comes first in it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from diffusers.models.normalization import (
    AdaLayerNormContinuous,
    AdaLayerNormZero,
    AdaLayerNormZeroSingle,
    SD35AdaLayerNormZeroX,
)
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.attention import AttentionLayers, Rotary, unsupported_in_head_norm
from optpipe.families.shared.blocks import Stream, unsupported_in_feed_forward
from optpipe.families.shared.fused import unexpected_types
from optpipe.families.shared.prompted import Conditions, PromptedTransformer
from optpipe.transforms.join_linears import ADDED_QKV, QKV, layers_of, project_qkv

Modulation = dict[nn.Module, Tensor]


class JointTransformer(PromptedTransformer, AttentionLayers):
    def _adaptive_norms(self) -> Iterator[Any]:
        for block in self.module.transformer_blocks:
            yield from (block.norm1, block.norm1_context)
        yield self.module.norm_out

    def _modulated(self) -> Iterator[tuple[nn.Module, int]]:
        return ((norm, norm.linear.out_features) for norm in self._adaptive_norms())

    def layers_read_ahead(self) -> Iterable[nn.Module]:
        return self._adaptive_norms()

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
        self.announce(block)
        attention, width = block.attn, image.h.shape[-1]
        own, added = modulation[block.norm1].split(width, 1), modulation[block.norm1_context]
        is_last = type(block.norm1_context) is AdaLayerNormContinuous
        added = added.split(width, 1)[::-1] if is_last else added.split(width, 1)
        h, x = self._norm(image, block.norm1.norm, *own[:2], *layers_of(attention, QKV))
        t, y = self._norm(
            text, block.norm1_context.norm, *added[:2], *layers_of(attention, ADDED_QKV)
        )

        for_image, for_text = self._attend_jointly(attention, x, y, rotary)

        image = Stream(h, (self._from_slice(attention.to_out[0], for_image), own[2]))
        if type(block.norm1) is SD35AdaLayerNormZeroX:
            image = Stream(self._settle(image), self._attend_again(block, h, *own[6:]))
        image = self._add_feed_forward(image, block.norm2, block.ff, *own[3:6])
        if is_last:
            return image, Stream(t)
        text = Stream(t, (self._from_slice(attention.to_add_out, for_text), added[2]))
        return image, self._add_feed_forward(
            text, block.norm2_context, block.ff_context, *added[3:]
        )

    def _attend_again(self, block: Any, h: Tensor, *modulation: Tensor) -> Any:
        """SD3.5's second attention, over the image alone."""
        attention, (shift, scale, gate) = block.attn2, modulation
        _, x = self._norm(Stream(h), block.norm1.norm, shift, scale, *layers_of(attention, QKV))
        attended = self._attend(attention, project_qkv(attention, x), (None, None))
        return self.split_k(attention.to_out[0], attended), gate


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
