"""Choosing among a model's sets of weight files, such as `*.fp16.safetensors`, by their names."""

import re
from collections import defaultdict
from collections.abc import Collection

from optpipe.errors import InputError, abridge

_STEM, _SHARD = "(?:diffusion_pytorch_model|pytorch_model|model)", r"(?:-\d+-of-\d+)?"
_VARIANT = r"(?:\.(?!safetensors)([^./]+?))?"
_WEIGHTS = re.compile(rf"{_STEM}(?:\.safetensors)?{_SHARD}{_VARIANT}{_SHARD}\.(safetensors|bin)")


def choose_variant(
    files: Collection[str], folders: Collection[str], asked: str | None, name: str
) -> str | None:
    """The one asked for; else none, if each folder has plain files; else the only one to serve."""
    held = [set(found) for folder in folders if (found := _by_variant(files, folder))]
    offered = sorted({variant for variants in held for variant in variants if variant})
    if asked is not None:
        if asked not in offered:
            fix = f"Choose from: {abridge(offered)}." if offered else "Leave it out."
            raise InputError(f"{name} has no weights of the variant {asked!r} (--variant). {fix}")
        return asked
    if not (lacking := [variants for variants in held if None not in variants]):
        return None
    serving = [variant for variant in offered if all(variant in each for each in lacking)]
    if len(serving) != 1:
        raise InputError(
            f"{name} has its weights only as variants: {abridge(offered)}. "
            + ("Choose one with variant= (--variant)." if serving else "None of them is complete.")
        )
    return serving[0]


def variant_in(files: Collection[str], folder: str, variant: str | None) -> str | None:
    """As in diffusers, a component that lacks the pipeline's variant has its plain files read."""
    return variant if variant in _by_variant(files, folder) else None


def weight_files(files: Collection[str], folder: str, variant: str | None) -> list[str]:
    """The files that `from_pretrained` reads: safetensors if there are any."""
    found = _by_variant(files, folder)
    names = sorted(found.get(variant) or found.get(None, []))
    return [name for name in names if name.endswith(".safetensors")] or names


def _by_variant(files: Collection[str], folder: str) -> dict[str | None, list[str]]:
    """`files` are relative paths with forward slashes, and the top folder is ''."""
    found = defaultdict(list)
    for file in files:
        parent, _, name = file.rpartition("/")
        if parent == folder and (match := _WEIGHTS.fullmatch(name)):
            found[match[1]].append(file)
    return dict(found)
