"""Prompt embeddings that are seeded by the text, for pipelines that have no text encoder."""

import inspect
import zlib
from typing import Any

import torch

from optpipe.errors import InputError
from optpipe.families import Prompt
from optpipe.families.registry import family_of
from optpipe.runtime.placement import execution_device
from optpipe.runtime.target import denoiser_of

_USUAL = (
    Prompt(300, "caption_channels"),
    Prompt(77, "cross_attention_dim"),
    Prompt(226, "text_embed_dim", lambda config: config.get("pooled_projection_dim")),
)
"""For a denoiser whose family declares none."""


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
    denoiser = denoiser_of(pipe)
    shape = _shape_for(denoiser)
    arguments = _embed(denoiser, shape, prompts, shape.tokens)
    if negative_prompts or shape.is_guided:
        texts = negative_prompts or [""] * len(prompts)
        negative = _embed(denoiser, shape, texts, shape.negative_tokens or shape.tokens)
        arguments |= {f"negative_{name}": value for name, value in negative.items()}
        arguments["negative_prompt"] = None  # A default of "" would clash with embeddings.
    return {name: value for name, value in arguments.items() if name in accepted}


def _embed(denoiser: Any, shape: Prompt, texts: list[str], tokens: int) -> dict[str, Any]:
    device = execution_device(denoiser)

    def draw(*sizes: int) -> torch.Tensor:
        seeds = (zlib.crc32(f"{len(sizes)} {text}".encode(errors="replace")) for text in texts)
        rows = [torch.randn(sizes, generator=torch.Generator().manual_seed(s)) for s in seeds]
        return torch.stack(rows).to(device, denoiser.dtype)

    # A token for each word, and one that ends the text.
    lengths = torch.tensor([len(text.split()) + 1 for text in texts])
    mask = (torch.arange(tokens) < lengths[:, None]).to(device, torch.int64)
    rows = draw(tokens, denoiser.config[shape.width])
    embeddings = {
        "prompt_embeds": list(rows) if shape.as_list else rows,
        "prompt_attention_mask": mask,
        "prompt_embeds_mask": torch.ones_like(mask),
    }
    if pooled_width := shape.pooled_width(denoiser.config):
        embeddings["pooled_prompt_embeds"] = draw(pooled_width)
    return embeddings


def _shape_for(denoiser: Any) -> Prompt:
    family = family_of(type(denoiser))
    for shape in (family.prompt,) if family and family.prompt else _USUAL:
        if isinstance(denoiser.config.get(shape.width), int):
            return shape
    name = type(denoiser).__name__
    raise InputError(f"This pipeline has no text encoder, and {name} cannot run without one.")
