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
from optpipe.loading.files import read_json
from optpipe.loading.index import (
    component_class,
    component_folders,
    components_in,
    diffusers_class,
    read_index,
)
from optpipe.loading.libraries import calling, without_boms
from optpipe.loading.options import Options
from optpipe.loading.sources import Source
from optpipe.loading.variants import choose_variant, variant_in
from optpipe.runtime.target import DENOISER_NAMES, models_in


def load_folder(source: Source, options: Options) -> Any:
    index, files = read_index(source), hub.list_files(source)
    homes = component_folders(index, files)
    if options.vae and "vae" not in homes:
        raise InputError(f"{source.name} has no VAE to replace. Leave out vae= (--vae).")
    variant = choose_variant(files, homes.values(), options.variant, source.name)
    folder = hub.fetch_pipeline(source, variant)

    # diffusers saves an absent text encoder, such as SD3's T5, but then asks for it.
    loaded: dict[str, Any] = {name: None for name, entry in index.items() if entry == [None, None]}
    with calling("diffusers", source.name):
        for name, entry in components_in(index).items():
            if name == "vae" and options.vae:
                continue
            own = replace(options, variant=variant_in(files, homes[name], variant))
            kind = component_class(*entry, source.name)
            if (part := _load_component(name, kind, folder / homes[name], own)) is not None:
                loaded[name] = part
        if options.vae:
            channels = _latent_channels(folder, loaded.get("transformer"))
            loaded["vae"] = components.load_vae(options.vae, options, channels)
        if isinstance(index.get("id2label"), dict):
            loaded["id2label"] = {int(label): name for label, name in index["id2label"].items()}
        pipeline_class = diffusers_class(index["_class_name"], diffusers.DiffusionPipeline, folder)
        with without_boms(folder) as readable:
            pipe = pipeline_class.from_pretrained(
                str(readable),
                dtype=options.dtype,
                local_files_only=True,
                trust_remote_code=False,
                **loaded,
            )
    pipe.register_to_config(_name_or_path=source.name)
    if "id2label" in index:
        pipe.register_to_config(id2label=index["id2label"])  # Or save_pretrained loses it.
    for model in models_in(pipe).values():
        model.eval()
    return pipe.to(options.device, silence_dtype_warnings=True)


def _load_component(name: str, kind: Any, folder: Path, options: Options) -> Any:
    """None for what is left to the pipeline: a tokenizer, or a class with a loader of its own."""
    if kind is None or "from_pretrained" in vars(kind):
        return None
    if issubclass(kind, diffusers.SchedulerMixin):
        return components.load_scheduler(kind, folder / "scheduler_config.json")
    if issubclass(kind, PreTrainedModel):
        return components.load_transformers_model(kind, folder, options)
    if not issubclass(kind, diffusers.ModelMixin):
        return None
    load = components.load_denoiser if name in DENOISER_NAMES else components.load_diffusers_model
    model = load(kind, folder, options)
    # Moved at once, so that the host holds one network at a time.
    return model if getattr(model, "is_quantized", False) else model.to(options.device)


def _latent_channels(folder: Path, transformer: Any) -> int | None:
    """Other denoisers' inputs may hold masks or packed patches, so their own VAE is the guide."""
    if (family := family_of(type(transformer))) and family.loader:
        return transformer.config.in_channels
    config = folder / "vae" / "config.json"
    return read_json(config).get("latent_channels") if config.is_file() else None
