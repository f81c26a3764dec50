"""Prompt embeddings that are seeded by the text, for pipelines that have no text encoder."""

import inspect
import zlib
from typing import Any

import torch

from optpipe.errors import InputError

_TOKENS = {"FluxTransformer2DModel": 512, "SD3Transformer2DModel": 333}
_UNPOOLED = {
    "Flux2Transformer2DModel": (512, "joint_attention_dim"),
    "ZImageTransformer2DModel": (40, "cap_feat_dim"),
    "QwenImageTransformer2DModel": (40, "joint_attention_dim"),
    "WanTransformer3DModel": (512, "text_dim"),
    "CogView4Transformer2DModel": (48, "text_embed_dim"),
}
_NEGATIVE_TOKENS = {"QwenImageTransformer2DModel": 6, "CogView4Transformer2DModel": 16}
_PIXART_TOKENS, _CLIP_TOKENS = 300, 77
_TIME_IDS = 6  # SDXL's two sizes and its crop, which share an input with the pooled text.


def lacks_text_encoder(pipe: Any) -> bool:
    encoders = [part for name, part in pipe.components.items() if name.startswith("text_encoder")]
    return bool(encoders) and all(encoder is None for encoder in encoders)


def seeded_prompt(
    pipe: Any, prompts: list[str], negative_prompts: list[str] | None = None
) -> dict[str, Any]:
    """The keyword arguments that take the place of `prompt` and `negative_prompt`.

    A row depends on its own text alone, and is the same on every device.
    """
    accepted = inspect.signature(pipe.__call__).parameters
    denoiser = getattr(pipe, "transformer", None) or pipe.unet
    kind = type(denoiser).__name__
    arguments = _embed(denoiser, prompts)
    # FLUX is distilled: it reads a negative prompt only for CFG.
    if negative_prompts or kind != "FluxTransformer2DModel":
        texts = negative_prompts or [""] * len(prompts)
        negative = _embed(denoiser, texts, _NEGATIVE_TOKENS.get(kind))
        arguments |= {f"negative_{name}": value for name, value in negative.items()}
        arguments["negative_prompt"] = None  # PixArt's default, "", clashes with embeddings.
    return {name: value for name, value in arguments.items() if name in accepted}


def _embed(denoiser: Any, texts: list[str], tokens: int | None = None) -> dict[str, Any]:
    usual_tokens, width, pooled_width = _sizes(denoiser)
    tokens = tokens or usual_tokens

    def draw(*shape: int) -> torch.Tensor:
        seeds = (zlib.crc32(f"{len(shape)} {text}".encode(errors="replace")) for text in texts)
        rows = [torch.randn(shape, generator=torch.Generator().manual_seed(s)) for s in seeds]
        return torch.stack(rows).to(denoiser.device, denoiser.dtype)

    # A token for each word, and one that ends the text.
    lengths = torch.tensor([len(text.split()) + 1 for text in texts])
    mask = (torch.arange(tokens) < lengths[:, None]).to(denoiser.device, torch.int64)
    rows = draw(tokens, width)
    embeddings = {
        "prompt_embeds": list(rows) if "cap_feat_dim" in denoiser.config else rows,
        "prompt_attention_mask": mask,
        "prompt_embeds_mask": torch.ones_like(mask),
    }
    if pooled_width:
        embeddings["pooled_prompt_embeds"] = draw(pooled_width)
    return embeddings


def _sizes(denoiser: Any) -> tuple[int, int, int | None]:
    """The text's tokens, their width, and the width of the pooled text."""
    config, name = denoiser.config, type(denoiser).__name__
    if name in _TOKENS:
        return _TOKENS[name], config.joint_attention_dim, config.pooled_projection_dim
    if name in _UNPOOLED:
        return _UNPOOLED[name][0], config[_UNPOOLED[name][1]], None
    width = config.get("caption_channels") or config.get("cross_attention_dim")
    if not isinstance(width, int):
        raise InputError(f"This pipeline has no text encoder, and {name} cannot run without one.")
    if config.get("addition_embed_type") == "text_time":
        time_width = _TIME_IDS * config.addition_time_embed_dim
        return _CLIP_TOKENS, width, config.projection_class_embeddings_input_dim - time_width
    return _PIXART_TOKENS if "caption_channels" in config else _CLIP_TOKENS, width, None
