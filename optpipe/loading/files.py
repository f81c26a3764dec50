"""Reading configs and weights from disk, without running anything that they hold."""

import argparse
import json
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from optpipe.errors import InputError, abridge, first_line

Weights = dict[str, Tensor]

MAX_JSON_BYTES = 16 * 2**20
_WEIGHTS_STEM = "diffusion_pytorch_model"
_WRAPPER_KEYS = ("ema", "model", "state_dict")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    weights: Weights
    args: dict[str, Any]
    """The training script's."""
    stated: dict[str, Any]
    """The config beside it, if it has one."""


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy or download the model again.")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over {MAX_JSON_BYTES // 2**20} MB, too large for a config.")
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


def read_checkpoint(path: Path) -> tuple[Weights, dict[str, Any]]:
    """A file's weights, memory-mapped where its format allows, and its training arguments."""
    content = _read(path)
    args: Any = {}
    if isinstance(content, Mapping):
        args = content.get("args")
        args = vars(args) if isinstance(args, argparse.Namespace) else args
        wrapped = (content.get(key) for key in _WRAPPER_KEYS)
        content = next((part for part in wrapped if isinstance(part, Mapping) and part), content)
    if not isinstance(content, Mapping) or not content:
        raise InputError(f"{path} holds no state dict.")
    weights = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}
    if others := [repr(key) for key in content if key not in weights and key != "args"]:
        raise InputError(
            f"{path} is not a state dict, and has none under 'ema' or 'model': "
            f"no tensor is at {abridge(others)}."
        )
    return weights, dict(args) if isinstance(args, Mapping) else {}


def arguments_beside(checkpoint: Path) -> dict[str, Any]:
    """Training arguments that were saved in a file of their own."""
    if not (path := checkpoint.with_name("model_args.pth")).is_file():
        return {}
    content = _read(path, "Save it with plain values only, or remove it and pass heads=N.")
    if not isinstance(content, argparse.Namespace | Mapping):
        raise InputError(f"{path} holds no training arguments. Copy or download it again.")
    return vars(content) if isinstance(content, argparse.Namespace) else dict(content)


def read_model_folder(folder: Path, variant: str | None) -> Weights:
    """The weights that `save_pretrained` wrote, from one file or from shards."""
    path = _weights_file(folder, variant)
    if path.suffix != ".json":
        return read_checkpoint(path)[0]
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shard_of.values()
    ):
        raise InputError(f"{path} must have a weight_map that names files in its own folder.")
    weights: Weights = {}
    for name in sorted(set(shard_of.values())):
        shard = read_checkpoint(folder / name)[0]
        if repeated := sorted(shard.keys() & weights.keys()):
            raise InputError(f"Two shards in {folder} hold {abridge(repeated)}.")
        weights |= shard
    return weights


def _weights_file(folder: Path, variant: str | None) -> Path:
    tag = f".{variant}" if variant else ""
    for suffix in ("safetensors", "bin"):
        indexes = f".{suffix}.index{tag}.json", f"{tag}.{suffix}.index.json"
        for ending in (*indexes, f"{tag}.{suffix}"):
            if (path := folder / (_WEIGHTS_STEM + ending)).is_file():
                return path
    raise InputError(
        f"{folder} has no {_WEIGHTS_STEM}.safetensors or .bin. Copy or download the model again."
    )


def _read(path: Path, fix: str = "Save the state dict alone, or as .safetensors.") -> object:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Damaged files raise errors of many classes.
        if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(
                f"{path} holds a Python object ({refused[1]}), and unpickling it could run code. "
                + fix
            ) from None
        raise InputError(
            f"{path} is damaged, or is not a checkpoint. Copy or download it again. PyTorch 2.16 "
            "also refuses the format from before 1.6: save such a file again with 2.13."
        ) from error
