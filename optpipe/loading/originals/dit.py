"""DiT from the authors' checkpoints: its sizes, their settings, its embedders and its positions."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import torch
from diffusers import DiTTransformer2DModel

from optpipe.errors import InputError
from optpipe.families.declaration import Config
from optpipe.families.dit import NULL_LABEL
from optpipe.loading.files import Checkpoint, Weights, read_model_folder
from optpipe.loading.networks import build_empty, fill, keys_error
from optpipe.loading.options import Options
from optpipe.loading.originals import Loader, checked_heads, no_null_label_error, require_ranks
from optpipe.transforms.keymap import Remapped, load_preset, remap

_ORIGINAL_PRESET = "facebook_dit"
_POSITIONS = "pos_embed.pos_embed"
_FIRST_EMBEDDER = "transformer_blocks.0.norm1.emb."
_BLOCK = re.compile(r"^transformer_blocks\.(\d{1,9})\.")

# diffusers keeps keys with an underscore in the config, and saves them, but does not act on them.
_SHIFT = "_downscale_freq_shift"
_ORIGINAL_CONFIG = {"norm_eps": 1e-6, _SHIFT: 0}

_SIZES = {"S": (12, 384, 6), "B": (12, 768, 12), "L": (24, 1024, 16), "XL": (28, 1152, 16)}
"""The published depths, widths and heads."""
_PATCHES, _OUTPUT = "pos_embed.proj.weight", "proj_out_2.weight"
_LABEL_TABLE = "class_embedder.embedding_table.weight"


class DiTLoader(Loader):
    title = "a DiT"

    def from_checkpoint(self, checkpoint: Checkpoint, options: Options) -> Any:
        name, weights = checkpoint.name, checkpoint.weights
        remapped = remap(weights, [*options.key_maps, load_preset(_ORIGINAL_PRESET)], _is_dit_key)
        weights.clear()
        _check_is_dit(remapped.weights, name)
        config = _config(remapped.weights, checkpoint, options.heads)
        _pad_label_tables(remapped.weights, checkpoint.args.get("num_classes"), name)
        return _build_dit(config, remapped, options, name)

    def restore(self, model: Any, spare_keys: list[str], folder: Path, options: Options) -> None:
        _restore_frequency_shift(model, name := str(folder))
        if _POSITIONS in spare_keys:
            spare_keys.remove(_POSITIONS)
            _set_positions(model, read_model_folder(folder, options.variant)[_POSITIONS], name)

    def fill_remapped(
        self, model_class: Any, config: Config, folder: Path, options: Options
    ) -> Any:
        remapped = remap(read_model_folder(folder, options.variant), options.key_maps, _is_dit_key)
        return _build_dit(config, remapped, options, str(folder))


def _is_dit_key(key: str) -> bool:
    """Whether a DiT of some depth has a place for this key."""
    return _BLOCK.sub("transformer_blocks.0.", key) in _one_block_keys() or key == _POSITIONS


@functools.cache
def _one_block_keys() -> tuple[str, ...]:
    config = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 8}
    return tuple(build_empty(DiTTransformer2DModel, config, torch.float32, "DiT").state_dict())


def _build_dit(config: Config, remapped: Remapped, options: Options, name: str) -> Any:
    weights = remapped.weights
    is_original = load_preset(_ORIGINAL_PRESET) in remapped.used
    config = config | _ORIGINAL_CONFIG if is_original else config
    model = build_empty(DiTTransformer2DModel, config, options.dtype, name)
    if is_original:
        _repeat_embedder(weights, len(model.transformer_blocks))
    _restore_frequency_shift(model, name)
    if _POSITIONS in weights and not _set_positions(model, weights[_POSITIONS], name):
        del weights[_POSITIONS]
    return fill(model, remapped, options, name)


def _repeat_embedder(weights: Weights, depth: int) -> None:
    for key in [key for key in weights if key.startswith(_FIRST_EMBEDDER)]:
        for block in range(1, depth):
            weights.setdefault(_BLOCK.sub(f"transformer_blocks.{block}.", key), weights[key])


def _restore_frequency_shift(model: Any, name: str) -> None:
    shift = model.config.get(_SHIFT, 1)
    if shift not in (0, 1):
        raise InputError(f"{_SHIFT} in the config of {name} must be 0 or 1, not {shift!r}.")
    for block in model.transformer_blocks:
        block.norm1.emb.time_proj.downscale_freq_shift = shift


def _set_positions(model: Any, table: torch.Tensor, name: str) -> bool:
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


def _check_is_dit(weights: Weights, name: str) -> None:
    missing = [key for key in _one_block_keys() if key not in weights]
    if missing:
        raise keys_error(name, missing, [key for key in weights if not _is_dit_key(key)])
    tables = {key: 2 for key in weights if key.endswith(_LABEL_TABLE)}
    require_ranks(weights, {_PATCHES: 4, _OUTPUT: 2, _POSITIONS: 3, **tables}, name)


def _config(weights: Weights, checkpoint: Checkpoint, heads: int | None) -> Config:
    name, args, stated = checkpoint.name, checkpoint.args, checkpoint.stated
    width, channels, patch, _ = weights[_PATCHES].shape
    depth = 1 + max(int(block[1]) for key in weights if (block := _BLOCK.match(key)))
    heads = heads or stated.get("num_attention_heads") or _known_heads(args, depth, width)
    heads = checked_heads(heads, depth, width, name)
    if _POSITIONS in weights:
        size = patch * math.isqrt(weights[_POSITIONS].shape[1])
    elif isinstance(args.get("image_size"), int):
        size = args["image_size"] // 8
    else:
        size = stated.get("sample_size", 32)
    outputs = len(weights[_OUTPUT]) // patch**2
    if outputs not in (channels, 2 * channels):
        raise InputError(
            f"{_OUTPUT} in {name} gives {outputs} channels, not {channels} or {2 * channels}."
        )
    return stated | {
        "num_layers": depth,
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "in_channels": channels,
        "out_channels": outputs,
        "patch_size": patch,
        "sample_size": size,
        "num_embeds_ada_norm": NULL_LABEL,
    }


def _known_heads(args: Config, depth: int, width: int) -> int | None:
    if named := re.fullmatch(r"DIT-(S|B|L|XL)/\d+", str(args.get("model")).upper()):
        return _SIZES[named[1]][2]
    return next((size[2] for size in _SIZES.values() if size[:2] == (depth, width)), None)


def _pad_label_tables(weights: Weights, classes: object, name: str) -> None:
    """Repeat each table's last row, the null label's, until it is where DiTPipeline looks."""
    for key in [key for key in weights if key.endswith(_LABEL_TABLE)]:
        table = weights[key]
        rows = len(table)
        if rows > NULL_LABEL + 1:
            raise InputError(
                f"{name} has {rows - 1} classes. The limit is {NULL_LABEL}, because "
                f"diffusers' DiTPipeline takes label {NULL_LABEL} to mean no class."
            )
        if rows == (classes if isinstance(classes, int) else NULL_LABEL):
            raise no_null_label_error(name)
        if rows <= NULL_LABEL:
            weights[key] = torch.cat([table, table[-1:].expand(NULL_LABEL + 1 - rows, -1)])
