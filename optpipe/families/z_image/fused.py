"""Z-Image: one stream, with an RMS norm on both sides of each branch.

    h += tanh(gate₁) · norm(out(attention(norm(h) · (1 + scale₁))))
    h += tanh(gate₂) · norm(down(swiglu(up(norm(h) · (1 + scale₂)))))

The blocks that refine a prompt have no scales or gates.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers import transformer_z_image as stock
from torch import Tensor, nn

from optpipe.families.shared.attention import from_complex, unsupported_in_head_norm
from optpipe.families.shared.blocks import Stream, rows_of_tokens
from optpipe.families.shared.stacks import FusedBlocks, Stack
from optpipe.transforms.join_linears import QKV, layers_of, project_qkv

_NORMS = "attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"
_GATE_AND_UP = "w1", "w3"


def parts_in(home: Any) -> dict[str, type]:
    """The ControlNet's module has its own copies of the transformer's classes."""
    return {
        **dict.fromkeys(_NORMS, RMSNorm),
        "attention": Attention,
        "attention.processor": home.ZSingleStreamAttnProcessor,
        "attention.to_out.1": nn.Dropout,
        "feed_forward": home.FeedForward,
    }


class FusedZImage(FusedBlocks):
    varying: ClassVar[tuple[str, ...]] = "x", "t", "controlnet_block_samples"
    constant: ClassVar[tuple[str, ...]] = (
        "cap_embedder",
        "context_refiner",
        "siglip_embedder",
        "siglip_refiner",
    )

    @staticmethod
    def unsupported_in_block(block: Any) -> Iterator[str]:
        yield from unsupported_in_head_norm(block.attention, "q", "k")
        norms = layers_of(block, _NORMS)
        if any(n.weight is None or n.bias is not None or n.eps != norms[0].eps for n in norms):
            yield "a block's norms have no weight, have a bias, or differ in eps"

    def block(
        self,
        block: Any,
        x: Tensor,
        attn_mask: Tensor | None,
        freqs_cis: Tensor,
        adaln_input: Any = None,
        noise_mask: Tensor | None = None,
        adaln_noisy: Any = None,
        adaln_clean: Any = None,
    ) -> Tensor:
        attention, layers, rows = block.attention, block.feed_forward, None
        scale1 = scale2 = gate1 = gate2 = None
        if block.modulation:
            if noise_mask is not None:  # The tokens of reference images are clean.
                rows = self.once("rows", rows_of_tokens, noise_mask == 1, len(adaln_clean))
                adaln_input = torch.cat([adaln_clean, adaln_noisy])
            modulation = block.adaLN_modulation(adaln_input).unflatten(1, (4, -1))
            scale1, _, scale2, _ = modulation.unbind(1)
            _, gate1, _, gate2 = modulation.tanh().unbind(1)

        stream = Stream(x, rows=rows)
        h, x = self._norm(stream, block.attention_norm1, None, scale1, *layers_of(attention, QKV))
        rotary = self.once(freqs_cis.shape, from_complex, freqs_cis)  # A stack may run twice.
        mask = None if attn_mask is None else attn_mask[:, None, None]
        attended = self._attend(attention, project_qkv(attention, x), rotary, mask=mask)
        branch = self.split_k(attention.to_out[0], attended)

        stream = Stream(h, (branch, gate1), rows, block.attention_norm2)
        h, x = self._norm(stream, block.ffn_norm1, None, scale2, *layers_of(layers, _GATE_AND_UP))
        branch = self.split_k(layers.w2, self._swiglu(layers, _GATE_AND_UP, x, layers.w2))
        return self._settle(Stream(h, (branch, gate2), rows, block.ffn_norm2))

    stacks: ClassVar = dict.fromkeys(
        ("noise_refiner", "context_refiner", "siglip_refiner", "layers"),
        Stack(stock.ZImageTransformerBlock, block, parts_in(stock)),
    )
