"""FLUX.2: joint blocks, then single blocks whose attention and SwiGLU share both matmuls.

joint, for each stream:  h += gate₁ · out(attention(norm(h) · (1 + scale₁) + shift₁))
                         h += gate₂ · down(swiglu(up(norm(h) · (1 + scale₂) + shift₂)))
single:                  qkv, u = up(norm(h) · (1 + scale) + shift)
                         h += gate · down([attention(qkv), swiglu(u)])
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from diffusers.models.transformers import transformer_flux2 as stock
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.attention import (
    from_repeated,
    unsupported_in_head_norm,
    unsupported_in_projections,
)
from optpipe.families.shared.blocks import Stream
from optpipe.families.shared.fused import Unsupported
from optpipe.families.shared.stacks import FusedBlocks, Known, Normed, Stack
from optpipe.kernels.matmul.split_k import Partials
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.join_linears import ADDED_QKV, QKV, layers_of

_JOINT_PARTS = {
    **dict.fromkeys(("norm1", "norm1_context", "norm2", "norm2_context"), nn.LayerNorm),
    **dict.fromkeys(("ff", "ff_context"), stock.Flux2FeedForward),
    **dict.fromkeys(("ff.act_fn", "ff_context.act_fn"), stock.Flux2SwiGLU),
    **dict.fromkeys(("ff.act_fn.gate_fn", "ff_context.act_fn.gate_fn"), nn.SiLU),
    "attn": stock.Flux2Attention,
    "attn.processor": stock.Flux2AttnProcessor,
    "attn.to_out.1": nn.Dropout,
}
_SINGLE_PARTS = {
    "norm": nn.LayerNorm,
    "attn": stock.Flux2ParallelSelfAttention,
    "attn.processor": stock.Flux2ParallelSelfAttnProcessor,
    "attn.mlp_act_fn": stock.Flux2SwiGLU,
    "attn.mlp_act_fn.gate_fn": nn.SiLU,
}


class FusedFlux2(FusedBlocks):
    varying = "hidden_states", "timestep"
    constant = "context_embedder", "pos_embed"

    @staticmethod
    def unsupported_in_block(block: Any) -> Iterator[str]:
        added = ("added_q", "added_k") if type(block) is stock.Flux2TransformerBlock else ()
        yield from unsupported_in_head_norm(block.attn, "q", "k", *added)
        yield from unsupported_in_projections(block.attn)

    def step(self, given: Mapping[str, Any], lora_scale: float, run: Callable[[Known], Any]) -> Any:
        if given.get("kv_cache_mode") is not None:
            raise Unsupported("it caches its reference images' keys and values")
        return run({})

    def joint_block(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb_mod_img: Tensor,
        temb_mod_txt: Tensor,
        image_rotary_emb: Any,
        joint_attention_kwargs: object,
    ) -> tuple[Tensor, Tensor]:
        attention, rotary = block.attn, self.once("rotary", from_repeated, *image_rotary_emb)
        own, added = temb_mod_img.chunk(6, 1), temb_mod_txt.chunk(6, 1)

        def norms(block: Any, image: Stream, text: Stream) -> Normed:
            return [
                self._norm(image, block.norm1, *own[:2], *layers_of(block.attn, QKV)),
                self._norm(
                    text, block.norm1_context, *added[:2], *layers_of(block.attn, ADDED_QKV)
                ),
            ]

        (h, x), (t, y) = self.normed(block, norms, hidden_states, encoder_hidden_states)
        for_image, for_text = self._attend_jointly(attention, x, y, rotary)

        image = Stream(h, (self._from_slice(attention.to_out[0], for_image), own[2]))
        image = self._add_swiglu(image, block.norm2, block.ff, *own[3:])
        text = Stream(t, (self._from_slice(attention.to_add_out, for_text), added[2]))
        text = self._add_swiglu(text, block.norm2_context, block.ff_context, *added[3:])
        h, t = self.hand_on(block, norms, image, self._clipped(text))
        return t, h

    def _add_swiglu(self, stream: Stream, norm: Any, layers: Any, *modulation: Tensor) -> Stream:
        (shift, scale, gate), down = modulation, layers.linear_out
        h, x = self._norm(stream, norm, shift, scale, layers.linear_in)
        return Stream(h, (self.split_k(down, self._swiglu(layers, ["linear_in"], x, down)), gate))

    def single_block(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        temb_mod: Tensor,
        image_rotary_emb: Any,
        joint_attention_kwargs: object,
        split_hidden_states: bool = False,
        text_seq_len: None = None,
    ) -> Tensor:
        attention, rotary = block.attn, self.once("rotary", from_repeated, *image_rotary_emb)
        shift, scale, gate = temb_mod.chunk(3, 1)
        up, down, width = attention.to_qkv_mlp_proj, attention.to_out, attention.inner_dim

        def norms(block: Any, stream: Stream) -> Normed:
            return [self._norm(stream, block.norm, shift, scale, block.attn.to_qkv_mlp_proj)]

        [(h, x)] = self.normed(block, norms, hidden_states)
        if is_plain_linear(up) and is_plain_linear(down) and up.bias is None:
            qkv = functional.linear(x, up.weight[: 3 * width]).chunk(3, -1)
            hidden = self.ops.linear_swiglu(x, up.weight[3 * width :])
            attended = self._attend(attention, qkv, rotary)
            branch = Partials(self.ops.linear_beside(attended, hidden, down.weight, down.bias))
        else:
            parts = up(x).split([width] * 3 + [attention.mlp_hidden_dim] * 2, -1)
            attended = self._attend(attention, parts[:3], rotary)
            branch = self.split_k(down, self.ops_into(down).swiglu_beside(attended, *parts[3:]))
        return self.hand_on(block, norms, self._clipped(Stream(h, (branch, gate))))[0]

    stacks: ClassVar = {
        "transformer_blocks": Stack(stock.Flux2TransformerBlock, joint_block, _JOINT_PARTS),
        "single_transformer_blocks": Stack(
            stock.Flux2SingleTransformerBlock, single_block, _SINGLE_PARTS
        ),
    }
