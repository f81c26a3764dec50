"""What DiT needs beyond its keys: the authors' settings, its embedders and its position table."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from diffusers import DDIMScheduler, DiTPipeline, DiTTransformer2DModel

from optpipe.errors import InputError
from optpipe.loading.files import Weights
from optpipe.loading.networks import build_empty, fill
from optpipe.loading.options import Options
from optpipe.models import LargeDiTModel, LargeDiTPipeline
from optpipe.rules.remap_keys import RECORD
from optpipe.transforms.keymap import Remapped, load_preset

ORIGINAL_PRESET = "facebook_dit"
POSITIONS = "pos_embed.pos_embed"
FIRST_EMBEDDER = "transformer_blocks.0.norm1.emb."
BLOCK = re.compile(r"^transformer_blocks\.(\d{1,9})\.")

# diffusers keeps keys with an underscore in the config, and saves them, but does not act on them.
_SHIFT = "_downscale_freq_shift"
_ORIGINAL_CONFIG = {"norm_eps": 1e-6, _SHIFT: 0}


def is_dit_key(key: str) -> bool:
    """Whether a DiT of some depth has a place for this key."""
    return BLOCK.sub("transformer_blocks.0.", key) in one_block_keys() or key == POSITIONS


@functools.cache
def one_block_keys() -> tuple[str, ...]:
    config = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 8}
    return tuple(build_empty(DiTTransformer2DModel, config, torch.float32, "DiT").state_dict())


def build_dit(config: Mapping[str, Any], remapped: Remapped, options: Options, name: str) -> Any:
    weights = remapped.weights
    is_original = load_preset(ORIGINAL_PRESET) in remapped.used
    config = {**config, **(_ORIGINAL_CONFIG if is_original else {})}
    model = build_empty(DiTTransformer2DModel, config, options.dtype, name)
    if is_original:
        _repeat_embedder(weights, len(model.transformer_blocks))
    restore_frequency_shift(model, name)
    if POSITIONS in weights:
        table = weights.pop(POSITIONS)
        if set_positions(model, table, name):
            weights[POSITIONS] = table
    setattr(model, RECORD, remapped.changes)
    return fill(model, weights, options, name)


def dit_pipeline(transformer: Any, vae: Any) -> Any:
    scheduler = DDIMScheduler(beta_schedule="linear", clip_sample=False)
    pipeline_class = LargeDiTPipeline if isinstance(transformer, LargeDiTModel) else DiTPipeline
    return pipeline_class(transformer=transformer, vae=vae, scheduler=scheduler)


def _repeat_embedder(weights: Weights, depth: int) -> None:
    for key in [key for key in weights if key.startswith(FIRST_EMBEDDER)]:
        for block in range(1, depth):
            weights.setdefault(BLOCK.sub(f"transformer_blocks.{block}.", key), weights[key])


def restore_frequency_shift(model: Any, name: str) -> None:
    shift = model.config.get(_SHIFT, 1)
    if shift not in (0, 1):
        raise InputError(f"{_SHIFT} in the config of {name} must be 0 or 1, not {shift!r}.")
    for block in model.transformer_blocks:
        block.norm1.emb.time_proj.downscale_freq_shift = shift


def set_positions(model: Any, table: torch.Tensor, name: str) -> bool:
    """Returns whether the table differs from diffusers' own, and so joins the state dict."""
    embedder = model.pos_embed
    computed = embedder.pos_embed
    if table.shape != computed.shape or table.is_meta:
        raise InputError(f"pos_embed in {name} is {list(table.shape)}, not {list(computed.shape)}.")
    table = table.detach().to(computed.dtype, copy=True)
    # diffusers recomputes the table on loading, so one that differs has to be saved.
    differs = not torch.allclose(table, computed, rtol=0, atol=1e-6)
    table = table.to(model.dtype) if differs else table  # As from_pretrained casts what is saved.
    embedder.register_buffer("pos_embed", table, persistent=differs)
    return differs
