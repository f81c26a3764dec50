"""Qwen-Image: text and image have their own layers, and meet in one attention.

    h += gate₁ · out(attention(norm(h) · (1 + scale₁) + shift₁))
    h += gate₂ · down(gelu(up(norm(h) · (1 + scale₂) + shift₂)))

Modulation is a third of the weights, so it is computed for many steps and both branches at once.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_qwenimage as stock
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.attention import Rotary, from_complex, unsupported_in_head_norm
from optpipe.families.shared.blocks import Stream, rows_of_tokens, unsupported_in_feed_forward
from optpipe.families.shared.hoisting import HOISTED_ROWS
from optpipe.families.shared.lora import WithLoraScale
from optpipe.families.shared.stacks import FusedBlocks, Known, Stack
from optpipe.transforms.join_linears import ADDED_QKV, QKV, layers_of

_PARTS = {
    **dict.fromkeys(("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"), nn.LayerNorm),
    "attn": Attention,
    "attn.processor": stock.QwenDoubleStreamAttnProcessor2_0,
    "attn.to_out.1": nn.Dropout,
}


class FusedQwenImage(FusedBlocks):
    varying = (
        "hidden_states",
        "timestep",
        "controlnet_block_samples",
        "controlnet_cond",
        "conditioning_scale",
    )
    constant = "txt_norm", "txt_in"

    @staticmethod
    def unsupported_in_block(block: Any) -> Iterator[str]:
        yield from unsupported_in_head_norm(block.attn, "q", "k", "added_q", "added_k")
        yield from unsupported_in_feed_forward(block, block.img_mlp)
        yield from unsupported_in_feed_forward(block, block.txt_mlp)

    def for_step(self, given: Mapping[str, Any], lora_scale: float) -> Known:
        latents, timestep = given["hidden_states"], given["timestep"]
        if given.get("additional_t_cond") is not None or timestep.dtype != latents.dtype:
            return {}
        call, hoisted = self.pipeline_call(), self.hoisted_for((), len(latents), lora_scale)
        if not (call and hoisted and (timeline := self.timeline(call, timestep))):
            return {}
        ahead = partial(WithLoraScale(self.module, self._modulate_ahead, lora_scale), latents)
        steps = HOISTED_ROWS // len(latents)
        return hoisted.at_step(ahead, timeline.as_given, timeline.index, steps)

    def _as_given(self, timesteps: Tensor, like: Tensor) -> Tensor:
        return timesteps.to(like) / 1000

    def _modulate_ahead(self, latents: Tensor, timesteps: Tensor) -> list[Known]:
        blocks, times = self.module.transformer_blocks, timesteps[:, None].expand(-1, len(latents))
        if blocks[0].zero_cond_t:  # Reference images are modulated as if they had no noise.
            times = torch.cat([times, times * 0], 1)
        temb = self.module.time_text_embed(times.flatten(), latents)
        tables = (_modulation(block, temb).chunk(len(timesteps)) for block in blocks)
        return [dict(zip(blocks, step, strict=True)) for step in zip(*tables, strict=True)]

    def block(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: Any,
        joint_attention_kwargs: object,
        modulate_index: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        attention, rows, mask = block.attn, None, None
        modulation = self.of_step[block] if self.of_step else _modulation(block, temb)
        own = added = modulation.chunk(12, 1)
        if modulate_index is not None:
            batch = len(modulation) // 2
            rows = self.once("rows", rows_of_tokens, modulate_index, batch)
            added = modulation[:batch].chunk(12, 1)
        if encoder_hidden_states_mask is not None:
            mask = self.once("mask", _joint_mask, encoder_hidden_states_mask, hidden_states)
        rotary = self.once("rotary", _joint_rotary, *image_rotary_emb)

        image, text = Stream(hidden_states, rows=rows), Stream(encoder_hidden_states)
        h, x = self._norm(image, block.img_norm1, *own[:2], *layers_of(attention, QKV))
        t, y = self._norm(text, block.txt_norm1, *added[6:8], *layers_of(attention, ADDED_QKV))
        for_image, for_text = self._attend_jointly(attention, x, y, rotary, mask)

        image = Stream(h, (self._from_slice(attention.to_out[0], for_image), own[2]), rows)
        image = self._add_feed_forward(image, block.img_norm2, block.img_mlp, *own[3:6])
        text = Stream(t, (self._from_slice(attention.to_add_out, for_text), added[8]))
        text = self._add_feed_forward(text, block.txt_norm2, block.txt_mlp, *added[9:])
        return self._settle(self._clipped(text)), self._settle(self._clipped(image))

    stacks: ClassVar = {"transformer_blocks": Stack(stock.QwenImageTransformerBlock, block, _PARTS)}


def _modulation(block: Any, temb: Tensor) -> Tensor:
    """Two shifts, scales and gates for the image, and then the text's."""
    return torch.cat([block.img_mod(temb), block.txt_mod(temb)], 1)


def _joint_rotary(image: Tensor, text: Tensor) -> Rotary:
    return from_complex(torch.cat([text, image]))


def _joint_mask(text_mask: Tensor, image: Tensor) -> Tensor:
    return functional.pad(text_mask, (0, image.shape[1]), value=True)[:, None, None]
