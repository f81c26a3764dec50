"""Z-Image's ControlNet: the transformer's equations, and a hint from each block.

It runs the transformer's own embedders and refiners. Its blocks may refine the control image too.
"""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.models.controlnets import controlnet_z_image as stock
from torch import Tensor

from optpipe.families.shared.stacks import Stack
from optpipe.families.z_image.fused import FusedZImage, parts_in


class FusedZImageControlNet(FusedZImage):
    varying = "x", "t", "control_context", "conditioning_scale"
    constant = "cap_embedder", "context_refiner"

    def control_block(
        self,
        block: Any,
        c: Tensor,
        x: Tensor,
        attn_mask: Tensor,
        freqs_cis: Tensor,
        adaln_input: Any = None,
    ) -> Tensor:
        """After the first block, `c` is a stack of the hints so far and the stream."""
        *hints, h = [block.before_proj(c) + x] if block.block_id == 0 else c.unbind()
        mask = attn_mask if len(h) > 1 else None  # It hides only a batch's padding.
        h = self.block(block, h, mask, freqs_cis, adaln_input)
        return torch.stack([*hints, block.after_proj(h), h])

    @classmethod
    def stacks_of(cls, model: Any) -> Mapping[str, Stack]:
        control = Stack(stock.ZImageControlTransformerBlock, cls.control_block, parts_in(stock))
        plain = Stack(stock.ZImageTransformerBlock, cls.block, parts_in(stock))
        return {
            **{name: cls.stacks[name] for name in ("noise_refiner", "context_refiner")},
            "control_noise_refiner": control if model.add_control_noise_refiner else plain,
            "control_layers": control,
        }
