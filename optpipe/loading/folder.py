"""Any diffusers pipeline, from a folder or from the hub.

Each network is loaded by its own `from_pretrained`, because the pipeline's does not tell which
weights were missing.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
from transformers import PreTrainedModel

from optpipe.errors import InputError
from optpipe.families.registry import family_of
from optpipe.loading import components, hub
from optpipe.loading.exports import refuse_on_hub
from optpipe.loading.files import read_json
from optpipe.loading.index import Index
from optpipe.loading.libraries import calling, without_boms
from optpipe.loading.options import Options
from optpipe.loading.sources import Source
from optpipe.loading.variants import choose_variant, variant_in
from optpipe.runtime.target import DENOISER_NAMES, models_in


def load_folder(source: Source, options: Options) -> Any:
    index, files = Index(source), hub.list_files(source)
    homes, labels = index.folders(files), index.stated.get("id2label")
    if options.vae and "vae" not in homes:
        raise InputError(f"{source.name} has no VAE to replace. Leave out vae= (--vae).")
    refuse_on_hub(source, files)
    swapped = _denoiser_to_swap(homes, source) if options.transformer else None
    read = [home for name, home in homes.items() if name != swapped]
    variant = choose_variant(files, read, options.variant, source.name)
    folder = hub.fetch_pipeline(source, variant, swapped)

    # diffusers saves an absent text encoder, such as SD3's T5, but then asks for it.
    loaded: dict[str, Any] = {name: None for name, it in index.stated.items() if it == [None, None]}
    with calling("diffusers", source.name):
        for name, home in homes.items():
            if name == "vae" and options.vae:
                continue
            own = replace(options, variant=variant_in(files, home, variant), network=name)
            if name == swapped:
                from optpipe.loading.single_file import load_single_file

                config = hub.fetch(source, Path(home, "config.json").as_posix())
                loaded[name] = load_single_file(index.class_of(name), config, own).to(own.home)
            elif (
                part := _load_component(name, index.class_of(name), folder / home, own)
            ) is not None:
                loaded[name] = part
        if options.vae:
            channels = _latent_channels(folder, loaded.get("transformer"))
            loaded["vae"] = components.load_vae(options.vae, options, channels)
        if isinstance(labels, dict):
            loaded["id2label"] = {int(label): name for label, name in labels.items()}
        with without_boms(folder) as readable:
            pipe = index.pipeline_class.from_pretrained(
                str(readable),
                dtype=options.dtype,
                local_files_only=True,
                trust_remote_code=False,
                **loaded,
            )
    pipe.register_to_config(_name_or_path=source.name)
    if "id2label" in index.stated:
        pipe.register_to_config(id2label=labels)  # Or save_pretrained loses it.
    for model in models_in(pipe).values():
        model.eval()
    return pipe.to(options.home, silence_dtype_warnings=True)


def _denoiser_to_swap(homes: dict[str, str], source: Source) -> str:
    for name in DENOISER_NAMES:
        if name in homes:
            return name
    raise InputError(f"{source.name} has no transformer or UNet for --transformer to replace.")


def _load_component(name: str, kind: Any, folder: Path, options: Options) -> Any:
    """None for what is left to the pipeline: a tokenizer, or a class with a loader of its own."""
    if kind is None or "from_pretrained" in vars(kind):
        return None
    if issubclass(kind, diffusers.SchedulerMixin):
        return components.load_scheduler(kind, folder / "scheduler_config.json")
    if options.export and name in options.export.networks:
        from optpipe.loading.exports.networks import read_network

        return read_network(kind, folder, options.export.networks[name], options)
    if issubclass(kind, PreTrainedModel):
        return components.load_transformers_model(kind, folder, options)
    if not issubclass(kind, diffusers.ModelMixin):
        return None
    model = components.load_diffusers_model(kind, folder, options, name in DENOISER_NAMES)
    # Moved at once, so that the host holds one network at a time.
    return model if getattr(model, "is_quantized", False) else model.to(options.home)


def _latent_channels(folder: Path, transformer: Any) -> int | None:
    """Other denoisers' inputs may hold masks or packed patches, so their own VAE is the guide."""
    if (family := family_of(type(transformer))) and family.loader:
        return transformer.config.in_channels
    config = folder / "vae" / "config.json"
    return read_json(config).get("latent_channels") if config.is_file() else None
