"""DiT (Peebles and Xie, 2023), as diffusers' `DiTTransformer2DModel` holds it."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers import DiTTransformer2DModel
from diffusers.models.activations import GELU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.embeddings import CombinedTimestepLabelEmbeddings, PatchEmbed, Timesteps
from diffusers.models.normalization import AdaLayerNormZero
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.attention import project_qkv
from optpipe.families.lean import unexpected_types
from optpipe.families.modulated import Block, ModulatedTransformer
from optpipe.families.quantized import Fp8Linear
from optpipe.kernels.fp8_rows import Fp8Rows
from optpipe.kernels.linear_parts import Parts


class LeanDiT(ModulatedTransformer):
    @staticmethod
    def recognizes(module: nn.Module) -> bool:
        return type(module).forward is DiTTransformer2DModel.forward

    @staticmethod
    def departures(model: Any) -> Iterator[str]:
        yield from unexpected_types((model.pos_embed, PatchEmbed), (model.norm_out, nn.LayerNorm))
        for block in model.transformer_blocks:
            yield from unexpected_types((block, BasicTransformerBlock))
            yield from unexpected_types(
                (block.norm1, AdaLayerNormZero),
                (block.attn1, Attention),
                (block.norm3, nn.LayerNorm),
                (block.ff, FeedForward),
            )
            yield from unexpected_types(
                (block.norm1.norm, nn.LayerNorm),
                (block.norm1.silu, nn.SiLU),
                (block.norm1.emb, CombinedTimestepLabelEmbeddings),
                (block.attn1.processor, AttnProcessor2_0),
                (block.attn1.norm_q, type(None)),
                (block.attn1.norm_k, type(None)),
                (block.attn2, type(None)),
            )
            yield from unexpected_types(
                (block.norm1.emb.time_proj, Timesteps),
                (block.attn1.to_out[1], nn.Dropout),
                (block.ff.net[1], nn.Dropout),
                (block.attn1.group_norm, type(None)),
                (block.attn1.spatial_norm, type(None)),
                (block.pos_embed, type(None)),
            )
            if block.attn1.residual_connection or block.attn1.rescale_output_factor != 1:
                yield "an attention adds or rescales its own output"
            if len(block.ff.net) != 3 or block.norm_type != "ada_norm_zero":
                yield "a block has other layers than DiT's"
            if block._chunk_size is not None:
                yield "feed-forward chunking is on"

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

    def _denoise(self, latents: Tensor, modulations: Iterator[Tensor]) -> Tensor:
        x = self._run_blocks(self._embed_patches(latents), modulations)
        return self._unpatchify(self.module.proj_out_2(x))

    def _blocks(self) -> Iterator[Block]:
        for block in self.module.transformer_blocks:
            yield Block(block.norm1.norm, block.attn1, block.norm3, block.ff)

    def _first_layers(self, branch: Any) -> tuple[Any, ...]:
        if isinstance(branch, Attention):
            return branch.to_q, branch.to_k, branch.to_v
        return (getattr(branch.net[0], "proj", None),)

    def _attend(self, attention: Attention, x: Tensor, *positions: Tensor) -> Parts:
        by_head = [part.unflatten(-1, (attention.heads, -1)) for part in project_qkv(attention, x)]
        return self.in_parts(attention.to_out[0], self.ops.attention(*by_head))

    def _feed_forward(self, feed_forward: FeedForward, x: Any) -> Parts:
        up, _, down = feed_forward.net
        if type(up) is not GELU or up.approximate != "tanh":
            x = up(x)
        elif type(up.proj) is nn.Linear:
            x = self.ops.linear_gelu(x, up.proj.weight, up.proj.bias)
        elif isinstance(x, Fp8Rows) and type(down) is Fp8Linear:
            x = up.proj.with_gelu(x)
        else:
            x = self.ops_into(down).gelu(up.proj(x))
        return self.in_parts(down, x)

    def _embed_patches(self, latents: Tensor) -> Tensor:
        embedder, size = self.module.pos_embed, self.module.patch_size
        batch, channels, height, width = latents.shape
        rows, columns = embedder.height, embedder.width
        if (height, width) != (rows * size, columns * size) or type(embedder.proj) is not nn.Conv2d:
            return embedder(latents).contiguous()
        # Patches do not overlap, so the convolution is a product, with tokens already in rows.
        patches = latents.reshape(batch, channels, rows, size, columns, size)
        patches = patches.permute(0, 2, 4, 1, 3, 5).reshape(batch, rows * columns, -1)
        tokens = functional.linear(patches, embedder.proj.weight.flatten(1), embedder.proj.bias)
        return tokens.add_(embedder.pos_embed)

    def _unpatchify(self, tokens: Tensor) -> Tensor:
        side, size = int(tokens.shape[1] ** 0.5), self.module.patch_size
        grid = tokens.reshape(tokens.shape[0], side, side, size, size, -1).permute(0, 5, 1, 3, 2, 4)
        return grid.reshape(tokens.shape[0], -1, side * size, side * size)
