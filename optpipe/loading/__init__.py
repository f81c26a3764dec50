"""Loading a model from any kind of source. torch is imported only once the source is found."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optpipe import settings
from optpipe.errors import InputError
from optpipe.families.registry import find_preset, presets
from optpipe.loading.exports import open_export
from optpipe.loading.options import Options, choose_device, device_of_rank, dtype_name
from optpipe.loading.origins import remember
from optpipe.loading.sources import (
    Kind,
    Source,
    canonical_source,
    find,
    find_transformer,
    find_vae,
    is_random,
    most_layers,
)
from optpipe.manifest import Manifest
from optpipe.profile import ProfileSource, load_profile
from optpipe.rules.offload import Offload
from optpipe.rules.parallel import Parallel
from optpipe.rules.registry import plan
from optpipe.rules.remap_keys import RemapKeys

if TYPE_CHECKING:
    import torch

__all__ = ["canonical_source", "is_language_model", "is_random", "load"]


def load(
    source: str | os.PathLike[str] | None = None,
    *,
    profile: ProfileSource | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    heads: int | None = None,
    vae: str | os.PathLike[str] | None = None,
    layers: int | None = None,
    variant: str | None = None,
    transformer: str | os.PathLike[str] | None = None,
    quantize: bool = False,
) -> Any:
    """Load a diffusers pipeline, or a causal language model of transformers, in eval mode.

    `source` is a hub id, a folder, an export, a checkpoint, `demo`, `demo-video` or `random:NAME`.
    `profile` gives the defaults for `source` and `dtype`, its `remap_keys` rule, and the `parallel`
    rule's split of a language model; `optimize` applies the rest. Under its `offload` rule, a
    pipeline stays in host memory.
    By default the device is CUDA if there is one, and else the CPU, with float32. On CUDA the dtype
    is float16, or from Ampere on bfloat16, if the checkpoint declares or stores that.
    `heads` serves checkpoint files that do not state theirs. `vae` is a folder or a hub id.
    `layers` shortens a random language or text-to-image model.
    `variant` picks weight files such as `*.fp16.safetensors`; a model's only variant needs none.
    `transformer` is a .safetensors or .gguf file that takes the place of the denoiser's weights.
    With `quantize`, the profile's `quantize` rule takes each layer as it is read, for good.
    Without, any model but an export is stock.
    """
    arguments = source, profile, dtype, device, heads, vae, layers, variant, transformer, quantize
    found, options = resolve(*arguments, download=True)
    pipe = load_source(found, options)
    if options.on_host:
        from optpipe.runtime.placement import place_all

        place_all(pipe, options.device)
    return pipe


def resolve(
    source: str | os.PathLike[str] | None,
    profile: ProfileSource | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    heads: int | None = None,
    vae: str | os.PathLike[str] | None = None,
    layers: int | None = None,
    variant: str | None = None,
    transformer: str | os.PathLike[str] | None = None,
    quantize: bool = False,
    download: bool = False,
) -> tuple[Source, Options]:
    """Check the arguments of `load`, and fill in their defaults.

    `download` lets the dtype `auto` fetch weights from the hub, for a caller that will load them.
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
    _check_layers(layers, found)
    _check_variant(variant, found)
    precision, export = dtype_name(dtype), open_export(found)
    file = None if transformer is None else find_transformer(transformer)
    if file and (export or found.kind not in (Kind.FOLDER, Kind.HUB) or is_language_model(found)):
        raise InputError(
            "transformer= (--transformer) is for a stock diffusers pipeline in a folder or on the "
            f"hub, and {found.name} is not one. Name the pipeline with --model."
        )
    if quantize and resolved is None:
        raise InputError("quantize=True follows a profile's quantize rule. Add profile=.")
    if export:
        precision = _export_dtype(export, precision, found)
    split = next((rule for rule in rules if isinstance(rule, Parallel) and rule.enabled), None)
    place = device_of_rank(choose_device(device)) if split else choose_device(device)
    split = split if split and settings.optimization_enabled() else None
    maps = [keymap for rule in remaps for keymap in rule.key_maps()]
    from optpipe.loading.precision import choose_dtype  # It imports torch.

    chosen = choose_dtype(precision, place, found, variant, download, file)
    options = Options(place, chosen, maps, heads, found_vae, layers, split, variant, file, export)
    if any(isinstance(rule, Offload) for rule in rules) and settings.optimization_enabled():
        options = replace(options, on_host=place.type == "cuda" and not is_language_model(found))
    if export:
        return found, replace(options, profile=found.name)
    if quantize and settings.optimization_enabled():
        options = replace(options, rules=tuple(step.rule for step in plan(rules)), profile=resolved)
    return found, options


def _export_dtype(export: Manifest, asked: str, source: Source) -> str:
    if asked not in ("auto", export.dtype):
        raise InputError(
            f"{source.name} was exported in {export.dtype}, not {asked}. "
            "Use the dtype auto, or export the model again."
        )
    return export.dtype


def is_language_model(source: Source) -> bool:
    """Whether transformers is to load it. Only a hub id needs the network."""
    if source.kind is Kind.HUB:
        from optpipe.loading import hub

        return not hub.is_pipeline(source.name)
    if source.kind is Kind.FOLDER:
        folder = Path(source.name)
        of_diffusers = [*folder.glob("model_index.json"), *folder.glob("diffusion_pytorch_model*")]
        return (folder / "config.json").exists() and not of_diffusers
    return source.kind is Kind.RANDOM and not find_preset(source.name)[1].pipeline


def _check_layers(layers: object, source: Source) -> None:
    if layers is None:
        return
    most = most_layers(source)
    if most is None:
        names = ", ".join(name for name, _, preset in presets() if preset.depth)
        raise InputError(f"layers= (--layers) is for {names}. Leave it out.")
    if type(layers) is not int or not 1 <= layers <= most:
        raise InputError(
            f"layers= (--layers) must be from 1 to {most} for {source.name}, not {layers!r}."
        )


def _check_variant(variant: str | None, source: Source) -> None:
    if variant is not None and source.kind not in (Kind.FOLDER, Kind.HUB):
        raise InputError(
            f"variant= (--variant) is for folders and hub ids, and {source.name} is neither. "
            "Leave it out."
        )


def _check_heads(heads: object, source: Source) -> None:
    if heads is None:
        return
    if type(heads) is not int or heads < 1:
        raise InputError(f"heads must be a whole number, 1 or more, not {heads!r}.")
    if source.kind is not Kind.FILE:
        raise InputError(
            f"heads= (--heads) is for checkpoint files, and {source.name} is not one. "
            "Leave it out, or name the file."
        )


def load_source(source: Source, options: Options) -> Any:
    import torch

    if options.export:
        from optpipe.loading.exports.reading import load_export as loader
    elif is_language_model(source):
        from optpipe.loading.language import load_language_model as loader
    elif source.kind is Kind.FILE:
        from optpipe.loading.checkpoint import load_checkpoint as loader
    elif source.kind is Kind.RANDOM:
        from optpipe.loading.seeded import load_seeded as loader
    else:
        from optpipe.loading.folder import load_folder as loader
    # Some constructors draw random numbers, which must not move the caller's seed.
    with torch.random.fork_rng(devices=[]):
        pipe = loader(source, options)
    remember(pipe, source, options)
    return pipe
