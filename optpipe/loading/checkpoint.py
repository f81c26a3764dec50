"""A DiT or Large-DiT pipeline from one checkpoint file, with the original keys or converted."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from optpipe.errors import InputError, abridge
from optpipe.loading import dit, large_dit
from optpipe.loading.components import load_vae
from optpipe.loading.files import Weights, read_checkpoint, read_json
from optpipe.loading.networks import checked_heads, keys_error, no_null_label_error, require_ranks
from optpipe.loading.options import Options
from optpipe.loading.sources import Kind, Source
from optpipe.transforms.keymap import load_preset, remap, remapped_keys

NULL_LABEL = 1000
"""The label that DiTPipeline passes for "no class", whatever the model."""

_SIZES = {"S": (12, 384, 6), "B": (12, 768, 12), "L": (24, 1024, 16), "XL": (28, 1152, 16)}
"""The published depths, widths and heads."""
_PATCHES, _OUTPUT = "pos_embed.proj.weight", "proj_out_2.weight"
_LABEL_TABLE = "class_embedder.embedding_table.weight"
_ANY_LABEL_TABLE = re.compile(r"embedder\.embedding_table\.|label_embedder\.weight")


def load_checkpoint(source: Source, options: Options) -> Any:
    path = Path(source.name)
    weights, args = read_checkpoint(path)
    stated = _config_beside(path)
    keys = remapped_keys(weights, options.key_maps)
    if not any(map(_ANY_LABEL_TABLE.search, (*keys, *weights))):
        raise _another_architecture(source.name, list(weights))
    if large_dit.is_large_dit(keys):
        args = args or large_dit.arguments_beside(path)
        transformer = large_dit.build_large_dit(weights, args, stated, options, source.name)
    else:
        transformer = _build_dit(weights, args, stated, options, source.name)

    flavour = "mse" if str(args.get("vae")).lower() == "mse" else "ema"
    vae = options.vae or Source(Kind.HUB, f"stabilityai/sd-vae-ft-{flavour}")
    try:
        return dit.dit_pipeline(transformer, load_vae(vae, options, transformer.config.in_channels))
    except InputError as error:
        if options.vae:
            raise
        raise InputError(
            f"{path.name} holds no VAE, and the default cannot be used. {error} "
            "Name another with vae= (--vae)."
        ) from error


def _another_architecture(name: str, keys: list[str]) -> InputError:
    return InputError(
        f"{name} holds another architecture than a DiT or a Large-DiT, the two that optpipe reads "
        f"from a single file: no table of class labels is among {abridge(map(repr, keys), 2)}. "
        "Name the model's folder or hub id, or load the file with diffusers' from_single_file and "
        "call optimize. For a DiT whose keys have other names, use a remap_keys rule."
    )


def _build_dit(
    weights: Weights, args: dict[str, Any], stated: dict[str, Any], options: Options, name: str
) -> Any:
    remapped = remap(weights, [*options.key_maps, load_preset(dit.ORIGINAL_PRESET)], dit.is_dit_key)
    weights.clear()
    _check_is_dit(remapped.weights, name)
    config = _config(remapped.weights, args, stated, options.heads, name)
    _pad_label_tables(remapped.weights, args.get("num_classes"), name)
    return dit.build_dit(config, remapped, options, name)


def _check_is_dit(weights: Weights, name: str) -> None:
    missing = [key for key in dit.one_block_keys() if key not in weights]
    if missing:
        raise keys_error(name, missing, [key for key in weights if not dit.is_dit_key(key)])
    tables = {key: 2 for key in weights if key.endswith(_LABEL_TABLE)}
    require_ranks(weights, {_PATCHES: 4, _OUTPUT: 2, dit.POSITIONS: 3, **tables}, name)


def _config_beside(path: Path) -> dict[str, Any]:
    """A file picked out of a diffusers folder still has that folder's config."""
    config = path.with_name("config.json")
    is_saved_model = path.name.startswith("diffusion_pytorch_model") and config.is_file()
    return read_json(config) if is_saved_model else {}


def _config(
    weights: Weights, args: dict[str, Any], stated: dict[str, Any], heads: int | None, name: str
) -> dict[str, Any]:
    width, channels, patch, _ = weights[_PATCHES].shape
    depth = 1 + max(int(block[1]) for key in weights if (block := dit.BLOCK.match(key)))
    heads = heads or stated.get("num_attention_heads") or _known_heads(args, depth, width)
    heads = checked_heads(heads, depth, width, name)
    if dit.POSITIONS in weights:
        size = patch * math.isqrt(weights[dit.POSITIONS].shape[1])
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


def _known_heads(args: dict[str, Any], depth: int, width: int) -> int | None:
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
