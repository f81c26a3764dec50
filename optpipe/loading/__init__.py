"""Loading a pipeline from any kind of source. torch is imported only once the source is found."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from optpipe.errors import InputError
from optpipe.loading.options import Options, choose_device, choose_dtype, dtype_name
from optpipe.loading.sources import Kind, Source, canonical_source, find, find_vae, is_random
from optpipe.profile import ProfileSource, load_profile
from optpipe.rules.remap_keys import RemapKeys

if TYPE_CHECKING:
    import torch

__all__ = ["canonical_source", "is_random", "load"]


def load(
    source: str | os.PathLike[str] | None = None,
    *,
    profile: ProfileSource | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    heads: int | None = None,
    vae: str | os.PathLike[str] | None = None,
) -> Any:
    """Load a stock diffusers pipeline, in eval mode.

    `source` is a hub id, a folder, a checkpoint file, `demo` or `random:NAME`. `profile` gives
    the defaults for `source` and `dtype`, and its `remap_keys` rule; `optimize` applies the rest.
    By default the device is CUDA if there is one, with float16, and else the CPU, with float32.
    `heads` serves checkpoint files that do not state theirs. `vae` is a folder or a hub id.
    """
    resolved = None if profile is None else load_profile(profile)
    if source is None:
        source = (resolved and resolved.model) or "demo"
    if dtype is None:
        dtype = resolved.dtype if resolved else "auto"
    rules = resolved.rules if resolved else ()
    remaps = [rule for rule in rules if isinstance(rule, RemapKeys) and rule.enabled]

    found, found_vae = find(source), None if vae is None else find_vae(vae)
    _check_heads(heads, found)
    precision = dtype_name(dtype)
    place = choose_device(device)
    maps = [keymap for rule in remaps for keymap in rule.key_maps()]
    return _load(found, Options(place, choose_dtype(precision, place), maps, heads, found_vae))


def _check_heads(heads: object, source: Source) -> None:
    if heads is None:
        return
    if not isinstance(heads, int) or isinstance(heads, bool) or heads < 1:
        raise InputError(f"heads must be a whole number, 1 or more, not {heads!r}.")
    if source.kind is not Kind.FILE:
        raise InputError(
            f"heads= (--heads) is for checkpoint files. {source.name} states its own: leave it out."
        )


def _load(source: Source, options: Options) -> Any:
    import torch

    from optpipe.loading.checkpoint import load_checkpoint
    from optpipe.loading.folder import load_folder
    from optpipe.loading.seeded import load_seeded

    loader = {Kind.FILE: load_checkpoint, Kind.RANDOM: load_seeded}.get(source.kind, load_folder)
    # Some constructors draw random numbers, which must not move the caller's seed.
    with torch.random.fork_rng(devices=[]):
        return loader(source, options)
