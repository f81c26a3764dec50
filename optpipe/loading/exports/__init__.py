"""Saving a model with its quantized layers, and reading it again. See docs/formats.md."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from optpipe.engine import profile_of
from optpipe.errors import InputError, a_type
from optpipe.loading.sources import Kind, Source
from optpipe.manifest import MANIFEST, Manifest, check_files, find_manifest
from optpipe.profile import Profile, Tolerance
from optpipe.runtime.target import unwrap


def export(pipe: Any, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Save a pipeline or a transformers model, with its quantized weights and its profile.

    `folder` must be new or empty, and appears whole or not at all. `load` reads it, and `optimize`
    takes it as a profile. `tokenizer` is for a bare model; by default it is the one in the folder
    or the hub repository that the model came from.

    Settings that no config holds are not saved, such as VAE tiling, attention processors and hooks.
    It refuses a loaded LoRA or IP-Adapter, FreeU, a scheduler's `set_shift`, a model split across
    ranks, and weights that another library quantized.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"export() takes a model, then a folder's path, not {a_type(folder)}.")
    from optpipe.loading.exports.writing import write_export

    subject = unwrap(pipe)
    if subject is not pipe and tokenizer is None:
        tokenizer = pipe.tokenizer
    write_export(subject, Path(folder).expanduser(), profile_of(subject), tokenizer)


def open_export(source: Source) -> Manifest | None:
    """None for any other model. Of the weights, only the sizes have been checked."""
    manifest = find_manifest(Path(source.name)) if source.kind is Kind.FOLDER else None
    if manifest:
        check_files(Path(source.name), manifest, weights=False)
    return manifest


def allowing_for(quantized_by: Profile, profile: Profile) -> Profile:
    """`profile`, with the limits of the one that quantized the model unless it has its own."""
    if profile.tolerance != Tolerance():
        return profile
    return replace(profile, tolerance=quantized_by.tolerance)


def refuse_on_hub(source: Source, files: list[str]) -> None:
    if source.kind is Kind.HUB and MANIFEST in files:
        raise InputError(
            f"{source.name} is an export, which is read from a folder. "
            f"Fetch it with `hf download {source.name} --local-dir FOLDER`, and name that."
        )
