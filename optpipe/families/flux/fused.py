"""FLUX.1: joint blocks with rotary positions, then single blocks over text and image together."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux as stock
from torch import Tensor, nn

from optpipe.families.flux.context_parallel import SplitTokens
from optpipe.families.shared import joint
from optpipe.families.shared.attention import (
    Rotary,
    from_repeated,
    unsupported_in_head_norm,
    unsupported_in_projections,
)
from optpipe.families.shared.blocks import Stream
from optpipe.families.shared.fused import Unsupported, unexpected_types
from optpipe.families.shared.prompted import Conditions, Step
from optpipe.kernels.matmul.split_k import Partials
from optpipe.runtime.compat import attention_backend, tree_map_only
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import find_override
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.join_linears import QKV, layers_of, project_qkv


class FusedFlux(joint.JointTransformer):
    split: SplitTokens | None = None
    """Under `parallel`, the blocks hold only this rank's tokens."""

    def install(self, journal: Journal) -> None:
        self.split = find_override(self.module, SplitTokens)
        super().install(journal)

    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        if not model.transformer_blocks:
            yield "it has no joint blocks"
        yield from joint.unsupported_in_adaptive_norm(model.norm_out)
        for block in model.transformer_blocks:
            yield from unexpected_types((block, stock.FluxTransformerBlock))
            yield from _unsupported_in_attention(block.attn)
            yield from joint.unsupported_in_joint_block(block)
        for block in model.single_transformer_blocks:
            yield from unexpected_types((block, stock.FluxSingleTransformerBlock))
            yield from _unsupported_in_attention(block.attn)
            yield from joint.unsupported_in_adaptive_norm(block.norm)
            yield from unsupported_in_head_norm(block.attn, "q", "k")
            if type(block.act_mlp) is not nn.GELU or block.act_mlp.approximate != "tanh":
                yield "a single block has another activation than GELU"

    def compute(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        pooled_projections: Any = None,
        timestep: Any = None,
        img_ids: Any = None,
        txt_ids: Any = None,
        guidance: Tensor | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        controlnet_block_samples: Any = None,
        controlnet_single_block_samples: Any = None,
        return_dict: bool = True,
        controlnet_blocks_repeat: bool = False,
    ) -> Any:
        controls = controlnet_block_samples, controlnet_single_block_samples
        if self.split:
            if reason := self.split.unsupported_reason():
                raise Unsupported(reason)
            self.split.check(
                hidden_states=hidden_states,
                encoder_hidden_states=encoder_hidden_states,
                pooled_projections=pooled_projections,
                timestep=timestep,
                guidance=guidance,
                img_ids=img_ids,
            )
            controls = self.split.own(controls)
        extras = *controls, controlnet_blocks_repeat, attention_backend()  # So graphs follow it.
        prompt = encoder_hidden_states, txt_ids, img_ids
        step = Step(hidden_states, timestep, prompt, (pooled_projections, guidance), extras)
        return self._denoise(step, joint_attention_kwargs, return_dict)

    def encode(self, size: tuple[int, ...], *prompt: Any) -> Any:
        text, *ids = self.split.own(prompt) if self.split else prompt
        tables = self.module.pos_embed(torch.cat([i[0] if i.ndim == 3 else i for i in ids]))
        return self.module.context_embedder(text), from_repeated(*tables)

    def modulate(self, timestep: Tensor, *vectors: Any) -> Tensor:
        pooled, guidance = vectors
        scalars = (v.to(pooled.dtype) * 1000 for v in (timestep, guidance) if v is not None)
        return self._modulate_by(self.module.time_text_embed(*scalars, pooled))

    def _as_given(self, timesteps: Tensor, like: Tensor) -> Tensor:
        return timesteps.to(like) / 1000

    def _adaptive_norms(self) -> Iterator[Any]:
        yield from super()._adaptive_norms()
        yield from (block.norm for block in self.module.single_transformer_blocks)

    def first_block(
        self, latents: Tensor, conditions: Conditions
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        latents = self.split.own(latents) if self.split else latents
        h, text = self.module.x_embedder(latents), conditions.encoded[0]
        return h, self._joint_blocks(h, text.expand(h.shape[0], -1, -1), conditions, slice(1))

    def other_blocks(self, state: tuple[Tensor, ...], conditions: Conditions) -> Tensor:
        image, text = self._joint_blocks(state[0], state[1], conditions, slice(1, None))
        modulation, rotary = self._modulation(conditions), conditions.encoded[1]
        blocks, controls = self.module.single_transformer_blocks, conditions.extras[1]
        stream = Stream(torch.cat([text, image], 1))
        text_tokens, patches = text.shape[1], image.shape[1]
        for index, block in enumerate(blocks):
            unread = text_tokens if block is blocks[-1] and not self.split else 0
            stream = self._clipped(self._single_block(block, stream, modulation, rotary, unread))
            if controls is not None:
                stream = Stream(self._settle(stream))
                stream.h[:, -patches:] += controls[index // math.ceil(len(blocks) / len(controls))]
        return self._settle(stream)[:, -patches:]

    def head(self, h: Tensor, conditions: Conditions, size: tuple[int, ...]) -> Tensor:
        tokens = self._output_tokens(h, conditions)
        return self.split.whole(tokens) if self.split else tokens

    def _joint_blocks(
        self, h: Tensor, t: Tensor, conditions: Conditions, which: slice
    ) -> tuple[Tensor, Tensor]:
        modulation, rotary = self._modulation(conditions), conditions.encoded[1]
        blocks, (controls, _, repeat, _) = self.module.transformer_blocks, conditions.extras
        image, text = Stream(h), Stream(t)
        for index, block in list(enumerate(blocks))[which]:
            image, text = self._joint_block(block, image, text, modulation, rotary)
            text = self._clipped(text)
            if controls is not None:
                share = math.ceil(len(blocks) / len(controls))
                control = controls[index % len(controls) if repeat else index // share]
                image = Stream(self._settle(image) + control)
        return self._settle(image), self._settle(text)

    def _single_block(
        self,
        block: Any,
        stream: Stream,
        modulation: joint.Modulation,
        rotary: Rotary,
        unread: int,
    ) -> Stream:
        """The first `unread` tokens are attended to, but left out of the result."""
        self.announce(block)
        attention, up, down = block.attn, block.proj_mlp, block.proj_out
        shift, scale, gate = modulation[block.norm].chunk(3, 1)
        h, x = self._norm(stream, block.norm.norm, shift, scale, up, *layers_of(attention, QKV))
        attended = self._attend(attention, project_qkv(attention, x), rotary)
        if unread:  # Fewer queries would save little, and cost cuDNN a second plan for each size.
            attended = attended[:, unread:]
            h, x = h[:, unread:], tree_map_only(Tensor, lambda t: t[:, unread:].contiguous(), x)
        if is_plain_linear(up) and is_plain_linear(down):
            hidden = self.ops.linear_gelu(x, up.weight, up.bias)
            branch = Partials(self.ops.linear_beside(attended, hidden, down.weight, down.bias))
        else:
            branch = self.split_k(down, self.ops_into(down).gelu_beside(attended, up(x)))
        return Stream(h, (branch, gate))

    def _softmax_attention(
        self, attention: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        if self.split:
            return self.split.attend(q, k, v, attention.processor._attention_backend).flatten(2)
        return super()._softmax_attention(attention, q, k, v)


def _unsupported_in_attention(attention: Any) -> Iterator[str]:
    yield from unexpected_types((attention, stock.FluxAttention))
    yield from unexpected_types((attention.processor, stock.FluxAttnProcessor))
    yield from unsupported_in_projections(attention)
