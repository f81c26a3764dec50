"""Large-DiT: modulated blocks with RMS norms, rotary attention and SwiGLU."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.families.dit.sampler import DiTSampler
from optpipe.families.shared.fused import unexpected_types
from optpipe.families.shared.modulated import Block, ModulatedTransformer
from optpipe.kernels.matmul.split_k import Partials
from optpipe.kernels.rotary import RotaryOptions, rotary_table
from optpipe.models.large_dit import (
    LargeDiTBlock,
    RotaryAttention,
    SwiGLU,
    patchify,
    repeat_heads,
    unpatchify,
)
from optpipe.models.large_dit_pipeline import LargeDiTPipeline, for_scheduler, guide
from optpipe.transforms.join_linears import GATE_AND_UP, project_joined, project_qkv


class FusedLargeDiT(ModulatedTransformer):
    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        yield from unexpected_types((model.norm_out, nn.LayerNorm))
        for block in model.blocks:
            yield from unexpected_types((block, LargeDiTBlock))
            yield from unexpected_types(
                (block.attention_norm, nn.RMSNorm),
                (block.attention, RotaryAttention),
                (block.feed_forward_norm, nn.RMSNorm),
                (block.feed_forward, SwiGLU),
            )
            if block.attention_norm.eps is None or block.feed_forward_norm.eps is None:
                yield "an RMS norm has no eps"
            q, k = block.attention.norm_q, block.attention.norm_k
            if {type(q), type(k)} != {nn.Identity}:
                yield from unexpected_types((q, nn.LayerNorm), (k, nn.LayerNorm))
                if q.weight is None or k.weight is None or q.eps != k.eps:
                    yield "the norms of q and k lack a weight, or differ in eps"

    def _modulations(
        self, timesteps: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> Iterator[Tensor]:
        condition = self.module.condition_embedder(timesteps, labels)
        for block in self.module.blocks:
            yield block.modulation(condition)
        yield self.module.output_modulation(condition)

    def layers_read_ahead(self) -> Iterable[nn.Module]:
        return (block.modulation for block in self.module.blocks)

    def _embed(self, latents: Tensor) -> tuple[Tensor, ...]:
        model = self.module
        h = model.patch_embedder(patchify(latents, model.patch_size))
        return h, *rotary_table(h.shape[1], model.head_size, h.device)

    def _project(self, x: Tensor, size: tuple[int, ...]) -> Tensor:
        return unpatchify(self.module.proj_out(x), self.module.patch_size, *size)

    def _blocks(self) -> Iterator[Block]:
        for block in self.module.blocks:
            yield Block(
                block,
                block.attention_norm,
                block.attention,
                block.feed_forward_norm,
                block.feed_forward,
            )

    def _first_layers(self, feed_forward: Any) -> list[Any]:
        return [feed_forward.gate_proj, feed_forward.up_proj]

    def _attend(self, attention: RotaryAttention, x: Tensor, *positions: Tensor) -> Partials:
        parts = project_qkv(attention, x)
        query, key, value = (part.unflatten(-1, (-1, attention.head_size)) for part in parts)
        query, key = self.ops.rotary(query, key, *positions, *_rotary_options(attention))
        key, value = (repeat_heads(part, attention.group_size) for part in (key, value))
        return self.split_k(attention.to_out, self.ops.attention(query, key, value))

    def _feed_forward(self, feed_forward: SwiGLU, x: Tensor) -> Partials:
        gate, up = project_joined(feed_forward, GATE_AND_UP, x)
        down = feed_forward.down_proj
        return self.split_k(down, self.ops_into(down).swiglu(gate, up))


def _rotary_options(attention: Any) -> RotaryOptions:
    q, k = attention.norm_q, attention.norm_k
    # The attention kernel wants one layout for q, k and v. Grouped heads are copied anyway.
    keep = attention.group_size == 1
    if type(q) is nn.Identity:
        return RotaryOptions(keep_pitch=keep)
    return RotaryOptions(
        "pairs", "layer", q.eps, q.weight, k.weight, q.bias, k.bias, keep_pitch=keep
    )


class LargeDiTSampler(DiTSampler):
    pipeline_class = LargeDiTPipeline
    family = FusedLargeDiT
    _for_scheduler = staticmethod(for_scheduler)
    _guide = staticmethod(guide)

    def _label_rows_and_null(self) -> tuple[int, int]:
        classes = self.pipe.transformer.config.num_classes
        return classes + 1, classes
