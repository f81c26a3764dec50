"""DiT (Peebles and Xie, 2023), as diffusers' `DiTTransformer2DModel` holds it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention
from diffusers.models.embeddings import CombinedTimestepLabelEmbeddings, Timesteps
from diffusers.models.normalization import AdaLayerNormZero
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.blocks import (
    unsupported_in_feed_forward,
    unsupported_in_plain_attention,
)
from optpipe.families.shared.fused import unexpected_types
from optpipe.families.shared.modulated import Block, ModulatedTransformer
from optpipe.families.shared.patches import (
    embed_patches,
    positions_for,
    unpatchify,
    unsupported_in_patch,
)
from optpipe.kernels.matmul.split_k import Partials
from optpipe.transforms.join_linears import project_qkv


class FusedDiT(ModulatedTransformer):
    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        yield from unsupported_in_patch(model.pos_embed)
        yield from unexpected_types((model.norm_out, nn.LayerNorm))
        for block in model.transformer_blocks:
            yield from unexpected_types((block, BasicTransformerBlock))
            yield from unexpected_types(
                (block.norm1, AdaLayerNormZero), (block.norm3, nn.LayerNorm)
            )
            yield from unexpected_types(
                (block.norm1.norm, nn.LayerNorm),
                (block.norm1.silu, nn.SiLU),
                (block.norm1.emb, CombinedTimestepLabelEmbeddings),
                (block.attn2, type(None)),
                (block.pos_embed, type(None)),
            )
            yield from unexpected_types((block.norm1.emb.time_proj, Timesteps))
            yield from unsupported_in_plain_attention(block.attn1)
            yield from unsupported_in_feed_forward(block, block.ff)
            if block.norm_type != "ada_norm_zero":
                yield "a block has other layers than DiT's"

    def _modulations(
        self, timesteps: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> Iterator[Tensor]:
        sinusoids: dict[tuple[Any, ...], Tensor] = {}
        conditions = []
        for block in self.module.transformer_blocks:
            # Fine-tunes may give each block its own embedder, so none is assumed equal to another.
            embedder = block.norm1.emb
            waves = embedder.time_proj
            kind = (
                waves.num_channels,
                waves.flip_sin_to_cos,
                waves.downscale_freq_shift,
                waves.scale,
            )
            if kind not in sinusoids:
                sinusoids[kind] = waves(timesteps.flatten()).to(dtype).view(*timesteps.shape, -1)
            time = embedder.timestep_embedder(sinusoids[kind])
            conditions.append(functional.silu(time + embedder.class_embedder(labels)))
            yield block.norm1.linear(conditions[-1])
        yield self.module.proj_out_1(conditions[0])

    def layers_read_ahead(self) -> Iterable[nn.Module]:
        return (block.norm1 for block in self.module.transformer_blocks)

    def _embed(self, latents: Tensor) -> tuple[Tensor, ...]:
        embedder = self.module.pos_embed
        return (embed_patches(embedder, latents, positions_for(embedder, *latents.shape[2:])),)

    def _project(self, x: Tensor, size: tuple[int, ...]) -> Tensor:
        side = int(x.shape[1] ** 0.5) * self.module.patch_size  # Stock's output is always square.
        return unpatchify(self.module.proj_out_2(x), self.module.patch_size, side, side)

    def _blocks(self) -> Iterator[Block]:
        for block in self.module.transformer_blocks:
            yield Block(block, block.norm1.norm, block.attn1, block.norm3, block.ff)

    def _first_layers(self, feed_forward: Any) -> list[Any]:
        return [getattr(feed_forward.net[0], "proj", None)]

    def _attend(self, attention: Attention, x: Tensor, *positions: Tensor) -> Partials:
        by_head = [part.unflatten(-1, (attention.heads, -1)) for part in project_qkv(attention, x)]
        return self.split_k(attention.to_out[0], self.ops.attention(*by_head))
