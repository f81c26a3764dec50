"""Large-DiT from the authors' checkpoints: what its weights' shapes and its arguments describe."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import torch

from optpipe.errors import InputError
from optpipe.families.declaration import Config
from optpipe.families.large_dit import SIZES
from optpipe.loading.files import Checkpoint, Weights
from optpipe.loading.networks import build_empty, fill, keys_error
from optpipe.loading.options import Options
from optpipe.loading.originals import Loader, checked_heads, no_null_label_error, require_ranks
from optpipe.models import LargeDiTModel
from optpipe.transforms.keymap import load_preset, remap

PRESET = "large_dit"
PUBLISHED_HEADS = 32
LATENT_CHANNELS = 4

_BLOCK = re.compile(r"^blocks\.(\d{1,9})\.")
_TELLTALE = re.compile(r"\.feed_forward\.(w[123]|(gate|up|down)_proj)\.")
_PATCHES, _OUTPUT = "patch_embedder.weight", "proj_out.weight"
_LABELS = "condition_embedder.label_embedder.weight"
_KEYS, _GATE = "blocks.0.attention.to_k.weight", "blocks.0.feed_forward.gate_proj.weight"


class LargeDiTLoader(Loader):
    title = "a Large-DiT"
    saves_arguments_beside = True

    def recognizes(self, keys: Iterable[str]) -> bool:
        """By Llama's feed-forward."""
        return any(map(_TELLTALE.search, keys))

    def from_checkpoint(self, checkpoint: Checkpoint, options: Options) -> Any:
        name, weights = checkpoint.name, checkpoint.weights
        remapped = remap(weights, [*options.key_maps, load_preset(PRESET)], _is_key)
        weights.clear()
        weights = remapped.weights
        if missing := [key for key in _one_block_keys(qk_norm=False) if key not in weights]:
            raise keys_error(name, missing, [key for key in weights if not _is_key(key)])
        require_ranks(weights, dict.fromkeys((_PATCHES, _OUTPUT, _LABELS, _KEYS, _GATE), 2), name)
        config = checkpoint.stated | _block_config(weights, checkpoint, options.heads)
        config |= _image_config(weights, checkpoint)
        model = build_empty(LargeDiTModel, config, options.dtype, name)
        return fill(model, remapped, options, name)


def _is_key(key: str) -> bool:
    return _BLOCK.sub("blocks.0.", key) in _one_block_keys(qk_norm=True)


@functools.cache
def _one_block_keys(qk_norm: bool) -> tuple[str, ...]:
    config = {"width": 2, "num_layers": 1, "num_attention_heads": 1, "qk_norm": qk_norm}
    return tuple(build_empty(LargeDiTModel, config, torch.float32, "Large-DiT").state_dict())


def _block_config(weights: Weights, checkpoint: Checkpoint, heads: int | None) -> Config:
    name, args, stated = checkpoint.name, checkpoint.args, checkpoint.stated
    width = len(weights[_PATCHES])
    depth = 1 + max(int(block[1]) for key in weights if (block := _BLOCK.match(key)))
    is_named = re.match(f"dit_llama_({'|'.join(SIZES)})_", str(args.get("model")).lower())
    published = PUBLISHED_HEADS if is_named or (depth, width) in SIZES.values() else None
    heads = checked_heads(
        heads or stated.get("num_attention_heads") or published, depth, width, name
    )
    kv_heads, left_over = divmod(len(weights[_KEYS]), width // heads)
    if left_over:
        raise InputError(
            f"{heads} heads (heads=N, --heads) of size {width // heads} do not divide "
            f"the width of {name}'s keys, {len(weights[_KEYS])}."
        )
    return {
        "width": width,
        "num_layers": depth,
        "num_attention_heads": heads,
        "num_kv_heads": kv_heads,
        "feed_forward_width": len(weights[_GATE]),
        "qk_norm": any(".attention.norm_" in key for key in weights),
    }


def _image_config(weights: Weights, checkpoint: Checkpoint) -> Config:
    name, args, stated = checkpoint.name, checkpoint.args, checkpoint.stated
    features = weights[_PATCHES].shape[1]  # Channels times the patch's area: one must be known.
    named = re.search(r"_patch([1-9]\d?)$", str(args.get("model")))
    patch = int(named[1]) if named else stated.get("patch_size")
    if not isinstance(patch, int) or patch < 1:
        patch = max(math.isqrt(features // LATENT_CHANNELS), 1)
    if features % patch**2 or len(weights[_OUTPUT]) not in (features, 2 * features):
        raise InputError(
            f"{name} takes {features} features a token and gives {len(weights[_OUTPUT])}, "
            f"which do not fit patches of {patch} by {patch}."
        )
    image_size, rows = args.get("image_size"), len(weights[_LABELS])
    size = image_size // 8 if isinstance(image_size, int) else stated.get("sample_size", 32)
    if not isinstance(size, int) or size < patch or size % patch:
        raise InputError(f"The latents of {name}, {size} wide, are not whole patches of {patch}.")
    if rows == args.get("num_classes"):
        raise no_null_label_error(name)
    return {
        "sample_size": size,
        "patch_size": patch,
        "in_channels": features // patch**2,
        "out_channels": len(weights[_OUTPUT]) // patch**2,
        "num_classes": rows - 1,
    }
