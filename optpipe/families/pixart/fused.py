"""PixArt alpha and Sigma (Chen et al., 2023): DiT's block with cross-attention to the prompt, and
one modulation for all blocks, to which each adds its own table."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from diffusers.models.attention import BasicTransformerBlock
from torch import Tensor, nn

from optpipe.families.shared.attention import AttentionLayers
from optpipe.families.shared.blocks import (
    Stream,
    unsupported_in_feed_forward,
    unsupported_in_plain_attention,
)
from optpipe.families.shared.fused import Unsupported, unexpected_types
from optpipe.families.shared.patches import (
    embed_patches,
    positions_for,
    unpatchify,
    unsupported_in_patch,
)
from optpipe.families.shared.prompted import Conditions, PromptedTransformer, Step
from optpipe.kernels.matmul.split_k import Partials
from optpipe.transforms.join_linears import QKV, layers_of, project_joined, project_qkv

MASKED = -10000.0


class FusedPixArt(PromptedTransformer, AttentionLayers):
    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        yield from unsupported_in_patch(model.pos_embed)
        yield from unexpected_types((model.norm_out, nn.LayerNorm))
        for block in model.transformer_blocks:
            yield from unexpected_types((block, BasicTransformerBlock))
            yield from unexpected_types((block.norm1, nn.LayerNorm), (block.norm2, nn.LayerNorm))
            yield from unsupported_in_plain_attention(block.attn1)
            yield from unsupported_in_plain_attention(block.attn2)
            yield from unsupported_in_feed_forward(block, block.ff)
            if block.only_cross_attention or block.pos_embed is not None:
                yield "a block has other layers than PixArt's"

    def compute(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        timestep: Any = None,
        added_cond_kwargs: dict[str, Any] | None = None,
        cross_attention_kwargs: dict[str, Any] | None = None,
        attention_mask: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        text, mask, added = encoder_hidden_states, encoder_attention_mask, added_cond_kwargs or {}
        if cross_attention_kwargs or attention_mask is not None:
            raise Unsupported("the denoiser was given cross_attention_kwargs or an attention_mask")
        if text is None or text.ndim != 3 or (mask is not None and mask.shape != text.shape[:2]):
            raise Unsupported("the prompt is not [batch, tokens, width], with a mask to match")
        sizes = added.get("resolution"), added.get("aspect_ratio")
        if self.module.use_additional_conditions and any(size is None for size in sizes):
            raise Unsupported("added_cond_kwargs lack the resolution or the aspect ratio")
        return self._denoise(Step(hidden_states, timestep, (text, mask), sizes), None, return_dict)

    def encode(self, size: tuple[int, ...], *prompt: Any) -> Any:
        model, (text, mask) = self.module, prompt
        bias = None if mask is None else (1 - mask.to(text.dtype)) * MASKED
        if model.caption_projection is not None:
            text = model.caption_projection(text)
        keys_and_values: list[Tensor] = []
        for block in model.transformer_blocks:
            self.announce(block)
            keys_and_values += project_joined(block.attn2, QKV[1:], text)
        return torch.stack(keys_and_values), bias, positions_for(model.pos_embed, *size)

    def modulate(self, timestep: Tensor, *vectors: Any) -> Tensor:
        model, (resolution, aspect_ratio) = self.module, vectors
        sizes = {"resolution": resolution, "aspect_ratio": aspect_ratio}
        dtype = model.scale_shift_table.dtype
        shared, embedding = model.adaln_single(timestep, sizes, timestep.shape[0], dtype)
        tables = torch.stack([block.scale_shift_table for block in model.transformer_blocks])
        parts = tables.flatten(1) + shared[:, None], model.scale_shift_table + embedding[:, None]
        return torch.cat([part.flatten(1) for part in parts], 1)

    def _modulated(self) -> Iterator[tuple[nn.Module, int]]:
        modules = *self.module.transformer_blocks, self.module
        return ((module, module.scale_shift_table.numel()) for module in modules)

    def first_block(
        self, latents: Tensor, conditions: Conditions
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        h = embed_patches(self.module.pos_embed, latents, conditions.encoded[2])
        return h, (self._blocks(h, conditions, slice(1)),)

    def other_blocks(self, state: tuple[Tensor, ...], conditions: Conditions) -> Tensor:
        return self._blocks(state[0], conditions, slice(1, None))

    def head(self, h: Tensor, conditions: Conditions, size: tuple[int, ...]) -> Tensor:
        model = self.module
        _, x = self._norm(
            Stream(h), model.norm_out, *self._modulation(conditions)[model].chunk(2, 1)
        )
        return unpatchify(model.proj_out(x), model.config.patch_size, *size)

    def _blocks(self, h: Tensor, conditions: Conditions, which: slice) -> Tensor:
        stream, modulation = Stream(h), self._modulation(conditions)
        keys_and_values, bias, _ = conditions.encoded
        for index, block in list(enumerate(self.module.transformer_blocks))[which]:
            self.announce(block)
            shift, scale, gate, *rest = modulation[block].chunk(6, 1)
            h, x = self._norm(stream, block.norm1, shift, scale, *layers_of(block.attn1, QKV))
            attended = self._attend(block.attn1, project_qkv(block.attn1, x), (None, None))
            branch = self.split_k(block.attn1.to_out[0], attended)
            h = self._settle(Stream(h, (branch, gate)))
            qkv = block.attn2.to_q(h), keys_and_values[2 * index], keys_and_values[2 * index + 1]
            branch = self._attend_to_prompt(block.attn2, qkv, bias)
            stream = self._add_feed_forward(Stream(h, (branch, None)), block.norm2, block.ff, *rest)
        return self._settle(stream)

    def _attend_to_prompt(self, attention: Any, qkv: Sequence[Tensor], bias: Any) -> Partials:
        by_head = (part.unflatten(-1, (attention.heads, -1)) for part in qkv)
        return self.split_k(attention.to_out[0], self.ops.cross_attention(*by_head, bias))
