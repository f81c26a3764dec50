"""A denoiser, a VAE or a scheduler, from the folder that its `save_pretrained` wrote."""

from pathlib import Path
from typing import Any

import diffusers

from optpipe import models
from optpipe.errors import InputError, first_line
from optpipe.keymap import remap
from optpipe.loading import dit, hub
from optpipe.loading.files import read_json, read_model_folder
from optpipe.loading.networks import build_empty, fill
from optpipe.loading.options import Options
from optpipe.loading.sources import Kind, Source
from optpipe.rules.remap_keys import RECORD


def diffusers_class(name: object, base: type, where: Path) -> Any:
    """A class of diffusers, or one of the few that optpipe adds to it."""
    library = models if name in models.__all__ else diffusers
    found = getattr(library, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(
            f"{where} names {name!r}, which diffusers {diffusers.__version__} does not have as a "
            f"{base.__name__}. optpipe runs no custom code."
        )
    return found


def load_denoiser(folder: Path, class_name: str, options: Options) -> Any:
    config, name = read_json(folder / "config.json"), str(folder)
    model_class = diffusers_class(class_name, diffusers.ModelMixin, folder)
    if config.get("quantization_config"):
        raise InputError(f"{name} is quantized. Load it with from_pretrained, then call optimize.")
    weights = read_model_folder(folder)

    is_legacy_dit = (
        class_name == "Transformer2DModel" and config.get("norm_type") == "ada_norm_zero"
    )
    if is_legacy_dit or model_class is diffusers.DiTTransformer2DModel:
        remapped = remap(weights, options.key_maps, dit.is_dit_key)
        weights.clear()
        return dit.build_dit(config, remapped, options, name)

    model = build_empty(model_class, config, options.dtype, name)
    remapped = remap(weights, options.key_maps, model.state_dict().__contains__)
    weights.clear()
    model._fix_state_dict_keys_on_load(remapped.weights)
    setattr(model, RECORD, remapped.changes)
    return fill(model, remapped.weights, options, name)


def load_vae(source: Source, options: Options, latent_channels: int | None = None) -> Any:
    folder = hub.fetch_vae(source.name) if source.kind is Kind.HUB else Path(source.name)
    if (folder / "vae").is_dir():
        folder /= "vae"
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is not a VAE's folder: it has no config.json, and no vae/.")
    config = read_json(folder / "config.json")
    model_class = diffusers_class(config.get("_class_name"), diffusers.ModelMixin, folder)
    if not hasattr(model_class, "decode"):
        raise InputError(f"{source.name} holds a {model_class.__name__}, which is not a VAE.")
    model = build_empty(model_class, config, options.dtype, str(folder))
    channels = model.config.get("latent_channels", latent_channels)
    if latent_channels not in (None, channels):
        raise InputError(
            f"The VAE {source.name} has {channels} latent channels; "
            f"this model needs {latent_channels}."
        )
    weights = read_model_folder(folder)
    model._fix_state_dict_keys_on_load(weights)  # Older VAEs call to_q "query", and so on.
    return fill(model, weights, options, str(folder))


def load_scheduler(folder: Path, class_name: str) -> Any:
    path = folder / "scheduler_config.json"
    scheduler_class = diffusers_class(class_name, diffusers.ConfigMixin, folder)
    config = read_json(path)
    try:
        return scheduler_class.from_config(config)
    except Exception as error:
        raise InputError(f"{path} does not describe a {class_name}: {first_line(error)}") from error
