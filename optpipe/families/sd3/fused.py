"""Stable Diffusion 3 and 3.5: joint blocks over patches with a cropped table of positions."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.attention import JointTransformerBlock
from diffusers.models.attention_processor import Attention, JointAttnProcessor2_0
from torch import Tensor

from optpipe.families.shared import joint
from optpipe.families.shared.attention import unsupported_in_head_norm
from optpipe.families.shared.blocks import Stream
from optpipe.families.shared.fused import unexpected_types
from optpipe.families.shared.patches import (
    embed_patches,
    positions_for,
    unpatchify,
    unsupported_in_patch,
)
from optpipe.families.shared.prompted import Conditions, Step


class FusedSD3(joint.JointTransformer):
    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        yield from unsupported_in_patch(model.pos_embed)
        yield from joint.unsupported_in_adaptive_norm(model.norm_out)
        for block in model.transformer_blocks:
            yield from unexpected_types((block, JointTransformerBlock))
            for attention in filter(None, (block.attn, block.attn2)):
                yield from unexpected_types((attention, Attention))
                yield from unexpected_types((attention.processor, JointAttnProcessor2_0))
                yield from unsupported_in_head_norm(attention, "q", "k")
            yield from joint.unsupported_in_joint_block(block)

    def compute(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        pooled_projections: Any = None,
        timestep: Any = None,
        block_controlnet_hidden_states: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
        skip_layers: Any = None,
    ) -> Any:
        extras = block_controlnet_hidden_states, tuple(skip_layers or ())
        step = Step(
            hidden_states, timestep, (encoder_hidden_states,), (pooled_projections,), extras
        )
        return self._denoise(step, joint_attention_kwargs, return_dict)

    def encode(self, size: tuple[int, ...], *prompt: Any) -> Any:
        return self.module.context_embedder(*prompt), positions_for(self.module.pos_embed, *size)

    def modulate(self, timestep: Tensor, *vectors: Any) -> Tensor:
        return self._modulate_by(self.module.time_text_embed(timestep, *vectors))

    def first_block(
        self, latents: Tensor, conditions: Conditions
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        text, positions = conditions.encoded
        h = embed_patches(self.module.pos_embed, latents, positions)
        return h, self._joint_blocks(h, text.expand(h.shape[0], -1, -1), conditions, slice(1))

    def other_blocks(self, state: tuple[Tensor, ...], conditions: Conditions) -> Tensor:
        return self._joint_blocks(state[0], state[1], conditions, slice(1, None))[0]

    def head(self, h: Tensor, conditions: Conditions, size: tuple[int, ...]) -> Tensor:
        return unpatchify(self._output_tokens(h, conditions), self.module.config.patch_size, *size)

    def _joint_blocks(
        self, h: Tensor, t: Tensor, conditions: Conditions, which: slice
    ) -> tuple[Tensor, Tensor]:
        blocks, (controls, skipped) = self.module.transformer_blocks, conditions.extras
        image, text, modulation = Stream(h), Stream(t), self._modulation(conditions)
        for index, block in list(enumerate(blocks))[which]:
            if index not in skipped:
                image, text = self._joint_block(block, image, text, modulation)
            if controls is not None and not block.context_pre_only:
                control = controls[int(index / (len(blocks) / len(controls)))]
                image = Stream(self._settle(image) + control)
        return self._settle(image), self._settle(text)
