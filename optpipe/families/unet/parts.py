"""The parts of a UNet that a fused forward computes itself. Any other module runs as it is."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.residual import channels_last, norm_arguments, residual_block
from optpipe.kernels import Operations
from optpipe.runtime.override import Override
from optpipe.transforms.join_linears import project_joined, project_qkv


@dataclass
class Step:
    """What the parts share during one pass."""

    ops: Operations
    announce: Callable[[nn.Module], None]
    prompt: Tensor | None
    keys_values: dict[nn.Module, Any]
    """Those that were computed from `prompt` earlier, by attention."""
    _activated: dict[Tensor, Tensor] = field(default_factory=dict)

    def silu(self, embedding: Tensor) -> Tensor:
        """Every residual block asks for that of the same time embedding."""
        if embedding not in self._activated:
            self._activated[embedding] = functional.silu(embedding)
        return self._activated[embedding]


class Running(threading.local):
    step: Step | None = None


class Part(Override):
    """Stock, except inside a fused forward, which has made sure that the model has no hook."""

    equivalent = True
    module: Any

    def __init__(self, module: nn.Module, running: Running) -> None:
        super().__init__(module)
        self.running = running

    def compute(self, step: Step, *args: Any, **kwargs: Any) -> Any:
        """The module's result, or None if its settings or arguments are not the usual ones."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        step = None if torch.compiler.is_dynamo_compiling() else self.running.step
        result = None if step is None else self.compute(step, *args, **kwargs)
        return self.inner(*args, **kwargs) if result is None else result


class ResidualPart(Part):
    def compute(self, step: Step, input_tensor: Tensor, temb: Any, *_: Any, **__: Any) -> Any:
        block = self.module
        if not (
            _is_group_norm(block.norm1)
            and _is_group_norm(block.norm2)
            and type(block.nonlinearity) is nn.SiLU
            and type(block.dropout) is nn.Dropout
            and block.upsample is block.downsample is None
            and block.time_embedding_norm == "default"
            and block.time_emb_proj is not None
        ):
            return None
        time = block.time_emb_proj(temb if block.skip_time_act else step.silu(temb))
        out = residual_block(step.ops, block, channels_last(input_tensor), time)
        return _divide(out, block.output_scale_factor)


class LastNormPart(Part):
    def compute(self, step: Step, input: Tensor) -> Any:
        return _group_norm(step, self.module, input) if _is_group_norm(self.module) else None


class ImageAttentionPart(Part):
    """Self-attention among an image's pixels, as in DDPM."""

    def compute(self, step: Step, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        attention, x = self.module, hidden_states
        kwargs.pop("temb", None)  # Only a spatial norm reads it.
        usual = _has_usual_heads(attention) and _is_group_norm(attention.group_norm)
        if args or kwargs or x.ndim != 4 or not usual:
            return None
        tokens = _as_tokens(_group_norm(step, attention.group_norm, x))
        out = _as_image(_attend(attention, *project_qkv(attention, tokens), mask=None), x)
        out = out + x if attention.residual_connection else out
        return _divide(out, attention.rescale_output_factor)


class TransformerPart(Part):
    """Stable Diffusion's blocks. Channels-last pixels are tokens already, so nothing is copied."""

    def compute(
        self,
        step: Step,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        *args: Any,
        cross_attention_kwargs: dict[str, Any] | None = None,
        attention_mask: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        return_dict: bool = True,
        **kwargs: Any,
    ) -> Any:
        model, image, options = self.module, hidden_states, cross_attention_kwargs or {}
        if args or kwargs or "gligen" in options or not _is_usual_transformer(model):
            return None
        tokens = _as_tokens(_group_norm(step, model.norm, image))
        x, branch = self._project(model.proj_in, tokens, image), None
        for block in model.transformer_blocks:
            step.announce(block)
            x, normed = _add_norm(step, x, branch, block.norm1)
            source = encoder_hidden_states if block.only_cross_attention else None
            branch = _attention(step, block.attn1, normed, source, attention_mask, options)
            if block.attn2 is not None:
                x, normed = _add_norm(step, x, branch, block.norm2)
                source, mask = encoder_hidden_states, encoder_attention_mask
                branch = _attention(step, block.attn2, normed, source, mask, options)
            x, normed = _add_norm(step, x, branch, block.norm3)
            branch = _feed_forward(step, block.ff, normed)
        x = x if branch is None else x + branch
        out = _as_image(self._project(model.proj_out, x, image), image) + image
        return Transformer2DModelOutput(sample=out) if return_dict else (out,)

    def _project(self, layer: Any, tokens: Tensor, image: Tensor) -> Tensor:
        if self.module.use_linear_projection:
            return layer(tokens)
        if type(layer) is nn.Conv2d and layer.kernel_size == (1, 1):  # This adds the bias for free.
            return functional.linear(tokens, layer.weight.flatten(1), layer.bias)
        return _as_tokens(layer(_as_image(tokens, image)))


def parts_of(unet: Any, running: Running) -> list[Part]:
    parts: list[Part] = []
    for module in unet.modules():
        if type(module) is ResnetBlock2D:
            parts.append(ResidualPart(module, running))
        elif type(module) is Transformer2DModel:
            parts.append(TransformerPart(module, running))
        elif type(module) is Attention and module.group_norm is not None:
            parts.append(ImageAttentionPart(module, running))
        elif module is unet.conv_norm_out:
            parts.append(LastNormPart(module, running))
    return parts


def prompt_readers(parts: list[Part]) -> list[Attention]:
    """The attentions that can be handed their keys and values."""
    models = [part.module for part in parts if isinstance(part, TransformerPart)]
    return [
        attention
        for model in filter(_is_usual_transformer, models)
        for block in model.transformer_blocks
        for attention in (block.attn1 if block.only_cross_attention else None, block.attn2)
        if _is_bare(attention)
    ]


def project_keys_values(attention: nn.Module, source: Tensor) -> Any:
    return project_joined(attention, ("to_k", "to_v"), source)


def _attention(
    step: Step, attention: Any, x: Tensor, source: Any, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if options or not _is_bare(attention):  # Such as an IP-Adapter's processor.
        return attention(x, encoder_hidden_states=source, attention_mask=mask, **options)
    if source is None:
        return _attend(attention, *project_qkv(attention, x), mask=mask)
    known = step.keys_values.get(attention) if source is step.prompt else None
    key, value = known or project_keys_values(attention, source)
    return _attend(attention, attention.to_q(x), key, value, mask=mask)


def _attend(attention: Any, *qkv: Tensor, mask: Tensor | None) -> Tensor:
    query, key, value = (x.unflatten(-1, (attention.heads, -1)).transpose(1, 2) for x in qkv)
    if mask is not None:
        batch, heads, length, _ = key.shape
        mask = attention.prepare_attention_mask(mask, length, batch).unflatten(0, (batch, heads))
    out = functional.scaled_dot_product_attention(query, key, value, mask)
    return attention.to_out[1](attention.to_out[0](out.transpose(1, 2).flatten(2)))


def _feed_forward(step: Step, network: Any, x: Tensor) -> Tensor:
    if type(network) is not FeedForward or type(network.net[0]) is not GEGLU:
        return network(x)
    first, *rest = network.net
    up, gate = first.proj(x).chunk(2, dim=-1)
    x = step.ops.geglu(gate, up)
    for layer in rest:
        x = layer(x)
    return x


def _add_norm(step: Step, x: Tensor, branch: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    if branch is not None and type(norm) is nn.LayerNorm:
        return step.ops.add_norm(x, branch, norm.weight, norm.bias, norm.eps, False)
    x = x if branch is None else x + branch
    return x, norm(x)


def _group_norm(step: Step, norm: Any, image: Tensor) -> Tensor:
    return step.ops.group_norm(channels_last(image), None, *norm_arguments(norm))


def _as_tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2)


def _as_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def _divide(x: Tensor, divisor: float) -> Tensor:
    return x if divisor == 1 else x / divisor


def _is_group_norm(norm: Any) -> bool:
    return type(norm) is nn.GroupNorm and norm.weight is not None and norm.bias is not None


def _has_usual_heads(attention: Any) -> bool:
    return (
        type(attention) is Attention
        and type(attention.processor) is AttnProcessor2_0
        and attention.spatial_norm is attention.norm_cross is None
        and attention.norm_q is attention.norm_k is None
    )


def _is_bare(attention: Any) -> bool:
    """Whether it is projections and attention, with nothing before or after."""
    return (
        _has_usual_heads(attention)
        and attention.group_norm is None
        and not attention.residual_connection
        and attention.rescale_output_factor == 1
    )


def _is_usual_transformer(model: Any) -> bool:
    return (
        model.is_input_continuous
        and _is_group_norm(model.norm)
        and all(
            type(block) is BasicTransformerBlock
            and block.norm_type == "layer_norm"
            and block.pos_embed is block._chunk_size is None
            for block in model.transformer_blocks
        )
    )
