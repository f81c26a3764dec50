"""Wan: self-attention over all frames, then attention to the prompt and to any image.

    h += gate₁ · out(attention(norm(h) · (1 + scale₁) + shift₁))
    h += out(attention(norm(h), text) + attention(norm(h), image))
    h += gate₂ · down(gelu(up(norm(h) · (1 + scale₂) + shift₂)))

Modulation is in float32, and q and k are normed across their heads.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, ClassVar

import torch
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor, nn

from optpipe.families.shared.attention import (
    from_repeated,
    unsupported_in_head_norm,
    unsupported_in_projections,
)
from optpipe.families.shared.blocks import Stream, unsupported_in_feed_forward
from optpipe.families.shared.fused import Unsupported
from optpipe.families.shared.stacks import FusedBlocks, Known, Stack
from optpipe.transforms.join_linears import ADDED_QKV, QKV, layers_of, project_joined, project_qkv

TEXT_TOKENS = 512  # Any before them are the image's.
_PARTS = {
    **dict.fromkeys(("norm1", "norm3"), FP32LayerNorm),
    **dict.fromkeys(("attn1", "attn2"), stock.WanAttention),
    **dict.fromkeys(("attn1.processor", "attn2.processor"), stock.WanAttnProcessor),
    **dict.fromkeys(("attn1.to_out.1", "attn2.to_out.1"), nn.Dropout),
    **dict.fromkeys(("attn2.norm_q", "attn2.norm_k"), nn.RMSNorm),
}


class FusedWan(FusedBlocks):
    varying = "hidden_states", "timestep"
    constant = "condition_embedder.text_embedder", "condition_embedder.image_embedder"

    @staticmethod
    def unsupported_in_block(block: Any) -> Iterator[str]:
        if type(block.norm2) not in (FP32LayerNorm, nn.Identity):
            yield f"found {type(block.norm2).__name__} in place of FP32LayerNorm"
        added = () if block.attn2.add_k_proj is None else ("added_k",)
        yield from unsupported_in_head_norm(block.attn1, "q", "k")
        yield from unsupported_in_head_norm(block.attn2, "q", "k", *added)
        yield from unsupported_in_projections(block.attn1)
        yield from unsupported_in_projections(block.attn2)
        yield from unsupported_in_feed_forward(block, block.ffn)

    def step(self, given: Mapping[str, Any], lora_scale: float, run: Callable[[Known], Any]) -> Any:
        """Wan 2.2 may give each token a timestep. Few differ, so one token stands for each."""
        if (timestep := given["timestep"]).ndim != 2:
            return run({})
        if len(timestep) not in (1, len(given["hidden_states"])):
            raise Unsupported("the denoiser was given more timesteps than latents")
        distinct, rows = timestep.unique(return_inverse=True)
        tokens = torch.arange(rows.numel(), device=rows.device)
        examples = rows.new_zeros(len(distinct))
        examples.scatter_reduce_(0, rows.flatten(), tokens, "amax")
        rows = rows.expand(len(given["hidden_states"]), -1).contiguous()
        return run({"rows": rows, "examples": examples})

    def block(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
    ) -> Tensor:
        own, cross, rows = block.attn1, block.attn2, self.of_step.get("rows")
        if rows is not None:
            temb = temb.flatten(0, 1)[self.of_step["examples"]]
        shift, scale, gate, *of_feed_forward = (block.scale_shift_table + temb.float()).unbind(1)

        stream = Stream(hidden_states, rows=rows)
        h, x = self._norm(stream, block.norm1, shift, scale, *layers_of(own, QKV))
        rotary = self.once("rotary", from_repeated, *(table[:, :, 0] for table in rotary_emb))
        attended = self._attend(own, project_qkv(own, x), rotary)
        stream = Stream(h, (self.split_k(own.to_out[0], attended), gate), rows)

        if type(block.norm2) is nn.Identity:
            h = x = self._settle(stream)
        else:
            h, x = self._norm(stream, block.norm2, None, None, cross.to_q)
        q = self._normed_heads(cross, cross.norm_q, cross.to_q(x))
        sources = self.once(block, self._keys_and_values, cross, encoder_hidden_states)
        attended = reduce(torch.add, (self._softmax_attention(cross, q, k, v) for k, v in sources))
        stream = Stream(h, (self.split_k(cross.to_out[0], attended), None), rows)
        del x, q, attended  # The feed-forward is where memory peaks.
        return self._settle(
            self._add_feed_forward(stream, block.norm3, block.ffn, *of_feed_forward)
        )

    def _keys_and_values(self, attention: Any, context: Tensor) -> list[tuple[Tensor, Tensor]]:
        sources = [(context, QKV, attention.norm_k)]
        if attention.add_k_proj is not None:
            start = context.shape[1] - TEXT_TOKENS
            sources = [
                (context[:, start:], QKV, attention.norm_k),
                (context[:, :start], ADDED_QKV, attention.norm_added_k),
            ]
        pairs = []
        for tokens, names, norm in sources:
            k, v = project_joined(attention, names[1:], tokens)
            k = self._normed_heads(attention, norm, k)
            pairs.append((k, v.contiguous().view(k.shape)))
        return pairs

    def _normed_heads(self, attention: Any, norm: Any, x: Tensor) -> Tensor:
        return self._norm(Stream(x), norm, None, None)[1].unflatten(-1, (attention.heads, -1))

    stacks: ClassVar = {"blocks": Stack(stock.WanTransformerBlock, block, _PARTS)}
