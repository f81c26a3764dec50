"""Qwen-Image: text and image have their own layers, and meet in one attention.

    h += gate₁ · out(attention(norm(h) · (1 + scale₁) + shift₁))
    h += gate₂ · down(gelu(up(norm(h) · (1 + scale₂) + shift₂)))

Modulation is a third of the weights, so it is computed for many steps and both branches at once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_qwenimage as stock
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.attention import Rotary, from_complex, unsupported_in_head_norm
from optpipe.families.shared.blocks import Stream, rows_of_tokens, unsupported_in_feed_forward
from optpipe.families.shared.hoisting import HOISTED_ROWS, read_later
from optpipe.families.shared.lora import WithLoraScale
from optpipe.families.shared.stacks import FusedBlocks, Known, Normed, Stack
from optpipe.transforms.join_linears import ADDED_QKV, QKV, layers_of
from optpipe.transforms.step_cache.clock import place_of

_PARTS = {
    **dict.fromkeys(("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"), nn.LayerNorm),
    **dict.fromkeys(("img_mod", "txt_mod"), nn.Sequential),
    **dict.fromkeys(("img_mod.0", "txt_mod.0"), nn.SiLU),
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
        if not len(block.img_mod) == len(block.txt_mod) == 2:
            yield "a block's modulation has further layers"

    def step(self, given: Mapping[str, Any], lora_scale: float, run: Callable[[Known], Any]) -> Any:
        """The scheduler's place is taken for the timestep's, and checked behind the pass."""
        latents, timestep, call = given["hidden_states"], given["timestep"], self.pipeline_call()
        place = call and self not in call.notes and place_of(call.pipeline)
        is_plain = given.get("additional_t_cond") is None and timestep.dtype == latents.dtype
        if not (call and place and is_plain):
            return run({})
        timesteps, index = place
        if not (hoisted := self.hoisted_for([timesteps], len(latents), lora_scale)):
            return run({})
        times = hoisted.once(_as_given, timesteps, timestep)
        is_right = read_later((timestep == times[index]).all())
        ahead = partial(WithLoraScale(self.module, self._modulate_ahead, lora_scale), latents)
        result = run(hoisted.at_step(ahead, times, index, HOISTED_ROWS // len(latents)))
        if is_right():
            return result
        call.notes[self] = "its timesteps are not its scheduler's"
        return run({})

    def layers_read_ahead(self) -> Iterable[nn.Module]:
        blocks = self.module.transformer_blocks if self.hoisted else ()
        return (layers for block in blocks for layers in (block.img_mod, block.txt_mod))

    def _modulate_ahead(self, latents: Tensor, times: Tensor) -> list[Known]:
        blocks, by_row = self.module.transformer_blocks, times[:, None].expand(-1, len(latents))
        if blocks[0].zero_cond_t:  # Reference images are modulated as if they had no noise.
            by_row = torch.cat([by_row, by_row * 0], 1)
        table = _modulation(blocks, self.module.time_text_embed(by_row.flatten(), latents))
        steps = table.unflatten(2, (len(times), -1)).movedim(2, 0).contiguous()
        return [dict(zip(blocks, step.unbind(), strict=True)) for step in steps]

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
        if modulate_index is not None:
            rows = self.once("rows", rows_of_tokens, modulate_index, len(temb) // 2)
        if encoder_hidden_states_mask is not None:
            mask = self.once("mask", _joint_mask, encoder_hidden_states_mask, hidden_states)
        rotary = self.once("rotary", _joint_rotary, *image_rotary_emb)

        def norms(block: Any, image: Stream, text: Stream) -> Normed:
            (own, added), image = self._parts(block, temb), image._replace(rows=rows)
            return [
                self._norm(image, block.img_norm1, *own[:2], *layers_of(block.attn, QKV)),
                self._norm(text, block.txt_norm1, *added[:2], *layers_of(block.attn, ADDED_QKV)),
            ]

        (h, x), (t, y) = self.normed(block, norms, hidden_states, encoder_hidden_states)
        for_image, for_text = self._attend_jointly(attention, x, y, rotary, mask)

        own, added = self._parts(block, temb)
        image = Stream(h, (self._from_slice(attention.to_out[0], for_image), own[2]), rows)
        image = self._add_feed_forward(image, block.img_norm2, block.img_mlp, *own[3:])
        text = Stream(t, (self._from_slice(attention.to_add_out, for_text), added[2]))
        text = self._add_feed_forward(text, block.txt_norm2, block.txt_mlp, *added[3:])
        h, t = self.hand_on(block, norms, self._clipped(image), self._clipped(text))
        return t, h

    def _parts(self, block: Any, temb: Tensor) -> Any:
        """Of its modulation: two shifts, scales and gates for the image, and the text's."""
        known = self.of_step
        if (block, "parts") not in known:
            own, added = (
                known[block] if block in known else _modulation([block], temb)[0]
            ).unbind()
            added = added[: len(added) // 2] if block.zero_cond_t else added
            known[block, "parts"] = own.chunk(6, 1), added.chunk(6, 1)
        return known[block, "parts"]

    stacks: ClassVar = {"transformer_blocks": Stack(stock.QwenImageTransformerBlock, block, _PARTS)}


def _modulation(blocks: Iterable[Any], temb: Tensor) -> Tensor:
    """[blocks, image and text, rows, two shifts, scales and gates]"""
    condition = functional.silu(temb)
    tables = [layers[1](condition) for block in blocks for layers in (block.img_mod, block.txt_mod)]
    return torch.stack(tables).unflatten(0, (-1, 2))


def _as_given(timesteps: Tensor, like: Tensor) -> Tensor:
    return timesteps.to(like) / 1000


def _joint_rotary(image: Tensor, text: Tensor) -> Rotary:
    return from_complex(torch.cat([text, image]))


def _joint_mask(text_mask: Tensor, image: Tensor) -> Tensor:
    return functional.pad(text_mask, (0, image.shape[1]), value=True)[:, None, None]
