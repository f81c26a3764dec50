"""A network or a scheduler, from the folder that its `save_pretrained` wrote."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers

from optpipe.errors import InputError, explained
from optpipe.loading import hub
from optpipe.loading.files import read_json
from optpipe.loading.index import diffusers_class
from optpipe.loading.libraries import (
    OWN_WAY,
    REMAP_ADVICE,
    calling,
    check_depth,
    check_keys,
    transformers_config,
    without_boms,
)
from optpipe.loading.options import Options
from optpipe.loading.originals import loader_for
from optpipe.loading.pretrained import read_pretrained
from optpipe.loading.sources import Kind, Source
from optpipe.loading.variants import choose_variant, variant_in, weight_files
from optpipe.runtime.weights import leave_mapped_files


def load_diffusers_model(
    model_class: Any, folder: Path, options: Options, is_denoiser: bool = False
) -> Any:
    config, loader = read_json(folder / "config.json"), loader_for(model_class)
    if is_denoiser and config.get("quantization_config"):
        raise InputError(f"{folder} is quantized. {OWN_WAY}")
    if is_denoiser and options.key_maps:
        return loader.fill_remapped(model_class, config, folder, options)
    check_depth(config.get("num_layers"), folder)
    with calling("diffusers", folder), without_boms(folder) as readable:
        model, info = read_pretrained(model_class, str(readable), options, variant=options.variant)
    # diffusers trusts an index of shards, which may list a key that no shard holds.
    unfilled = {key for key, parameter in model.named_parameters() if parameter.is_meta}
    unfilled -= {key for key, *_ in info["mismatched_keys"]}
    info["missing_keys"] = unfilled.union(info["missing_keys"])
    if options.device.type == "cpu":
        leave_mapped_files(model)  # A file may change later.
    loader.restore(model, info["unexpected_keys"], folder, options)
    check_keys(info, folder, REMAP_ADVICE if is_denoiser else "")
    return model


def load_transformers_model(model_class: Any, folder: Path, options: Options) -> Any:
    with calling("transformers", folder), without_boms(folder) as readable:
        model, info = read_pretrained(
            model_class,
            readable,
            options,
            config=transformers_config(model_class.config_class, readable),
            variant=options.variant,
            trust_remote_code=False,
        )
    check_keys(info, folder)
    return model


def load_vae(source: Source, options: Options, latent_channels: int | None = None) -> Any:
    """The VAE of `vae=`, from its own folder or a pipeline's, in `options.variant` if it has it."""
    files = hub.list_files(source)
    home = "vae" if "vae/config.json" in files else ""
    if not home and "config.json" not in files:
        raise InputError(
            f"{source.name} is not a VAE's folder: it has no config.json, and no vae/."
        )
    path = hub.fetch(source, Path(home, "config.json").as_posix())
    config = read_json(path)
    model_class = diffusers_class(config.get("_class_name"), diffusers.ModelMixin, path)
    if not hasattr(model_class, "decode"):
        raise InputError(f"{source.name} holds a {model_class.__name__}, which is not a VAE.")
    variant = choose_variant(files, [home], variant_in(files, home, options.variant), source.name)
    if source.kind is Kind.HUB:
        indexes = [file for file in files if file.startswith(home) and ".index." in file]
        for file in (*indexes, *weight_files(files, home, variant)):
            hub.fetch(source, file)
    own = replace(options, variant=variant, network="vae")
    model = load_diffusers_model(model_class, path.parent, own)
    channels = model.config.get("latent_channels") or model.config.get("z_dim", latent_channels)
    if latent_channels not in (None, channels):
        raise InputError(
            f"The VAE {source.name} has {channels} latent channels; "
            f"this model needs {latent_channels}."
        )
    return model.to(options.home)


def load_scheduler(scheduler_class: Any, path: Path) -> Any:
    config = read_json(path)
    with explained(f"{path} does not describe a {scheduler_class.__name__}"):
        return scheduler_class.from_config(config)
