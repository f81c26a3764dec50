"""Writing an export's folder."""

import os
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel

from optpipe.atomic import check_replaceable, partial_sibling
from optpipe.errors import InputError, abridge, first_line
from optpipe.loading.exports import allowing_for
from optpipe.loading.exports.networks import build_like, write_network
from optpipe.loading.index import Index
from optpipe.loading.language import load_tokenizer
from optpipe.loading.libraries import quiet
from optpipe.loading.origins import origin_of
from optpipe.loading.sources import Kind, Source, find
from optpipe.manifest import MANIFEST, Manifest, Network, describe_files, write_manifest
from optpipe.profile import Profile, load_profile
from optpipe.runtime.hooks import has_offloaded_layers
from optpipe.runtime.monitor import logger
from optpipe.runtime.placeholders import EmptyWeight
from optpipe.runtime.target import count_shards, denoiser_of, models_in
from optpipe.transforms.quantize.sites import rescaler_in


def write_export(pipe: Any, folder: Path, profile: Profile | None, tokenizer: Any = None) -> None:
    if not isinstance(pipe, diffusers.DiffusionPipeline | PreTrainedModel):
        raise InputError(
            f"export() takes a diffusers pipeline or a transformers model, not a "
            f"{type(pipe).__name__}. Put a diffusers network into its pipeline."
        )
    check_replaceable(folder, "Choose another folder.")
    for name, model in models_in(pipe).items():
        with torch.random.fork_rng(devices=[]):
            if reason := _why_not(model, pipe):
                raise InputError(f"This model cannot be exported, since {name} {reason}.")
    for name, part in getattr(pipe, "components", {}).items():
        if setter := _setter_used_on(part):
            raise InputError(
                f"This model cannot be exported, since no config holds what {setter}() did to "
                f"{name}. Export it without that, and make the call after loading."
            )
    origin = origin_of(pipe)
    profile = load_profile(profile or origin.profile or "stock")
    if origin.quantized_by:
        profile = allowing_for(load_profile(origin.quantized_by), profile)
    final = Path(os.path.realpath(folder))
    partial = partial_sibling(final)
    try:
        partial.mkdir(parents=True)
        with quiet("diffusers"), quiet("transformers"):
            if isinstance(pipe, PreTrainedModel):
                _write_tokenizer(tokenizer, origin.source, partial)
                networks = {"model": write_network(pipe, partial)}
            else:
                networks = _write_pipeline(pipe, partial)
        main = next(name for name, model in models_in(pipe).items() if model is denoiser_of(pipe))
        manifest = Manifest(
            profile_name=profile.name,
            profile=profile.to_dict() | {"model": None, "dtype": "auto"},
            dtype=networks[main].dtype,
            original=origin.original,
            versions={
                each.__name__: str(each.__version__) for each in (torch, diffusers, transformers)
            },
            networks=networks,
            files=describe_files(partial),
        )
        write_manifest(partial, manifest)
        for path in partial.rglob("*.safetensors"):  # safetensors lets only the owner read them.
            shutil.copymode(partial / MANIFEST, path)
        if final.exists():
            final.rmdir()  # Windows replaces no folder. This fails if it has been filled since.
        partial.rename(final)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot write {folder}: {first_line(error)}. Nothing was saved."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_pipeline(pipe: Any, folder: Path) -> dict[str, Network]:
    pipe.save_config(folder)
    Index(Source(Kind.FOLDER, str(folder)))  # Refuses the classes that `load` would.
    networks = {}
    for name, part in pipe.components.items():
        if isinstance(part, nn.Module):
            networks[name] = write_network(part, folder / name)
        elif part is not None:
            part.save_pretrained(folder / name)
    return networks


def _write_tokenizer(tokenizer: Any, source: str | None, folder: Path) -> None:
    try:
        if tokenizer is None:
            tokenizer = load_tokenizer(find(source or ""))
    except InputError:
        logger.warning("The export has no tokenizer, since none was found. Pass tokenizer=.")
        return
    tokenizer.save_pretrained(folder)


def _why_not(model: Any, pipe: Any) -> str | None:
    """Why reading it again would not give this network."""
    kind = type(model)
    is_known = kind.__module__.partition(".")[0] in ("diffusers", "transformers", "optpipe")
    if not (is_known and isinstance(model, diffusers.ModelMixin | PreTrainedModel)) or (
        "from_pretrained" in vars(kind)
    ):
        return f"is a {kind.__name__}, which cannot be built from a config. Export the plain model"
    if any(hasattr(module, "base_layer") for module in model.modules()):
        return "has a LoRA. Unload it, and load it on the export; or fuse it before quantizing"
    if (rescaler := rescaler_in(model)) and rescaler.layers_are_rescaled:
        return "rescaled its weights when it was called. Load it again, and export it first"
    if count_shards(model) > 1:
        return "is split across ranks. Export it from one process"
    if any(weight.is_meta for weight in model.parameters()) or _is_on_disk(model):
        return "is offloaded by hooks. Export it before offloading"
    if any(type(weight) not in (nn.Parameter, EmptyWeight) for weight in model.parameters()):
        return "was quantized by another library. Use its save_pretrained"
    own, built = _shapes(model), _shapes(build_like(kind, model.config, torch.float32))
    if changed := sorted({key for key, _ in own ^ built}):
        weights = {id(weight) for key, weight in model.named_parameters() if key in changed}
        for name, other in models_in(pipe).items():
            if other is not model and not weights.isdisjoint(map(id, other.parameters())):
                return f"borrows layers of {name}. Export the pipeline without it, and add it later"
        return f"has other layers than its config describes: {abridge(changed)}. Undo that change"
    return None


def _setter_used_on(part: Any) -> str | None:
    """One that changes the outputs, and leaves the config as it was."""
    if isinstance(part, diffusers.SchedulerMixin):
        for name in "shift", "scale_factors":
            if hasattr(part, f"set_{name}") and getattr(part, f"_{name}") != part.config.get(name):
                return f"set_{name}"
    blocks = getattr(part, "up_blocks", ())
    return "enable_freeu" if any(getattr(block, "b1", None) for block in blocks) else None


def _is_on_disk(model: nn.Module) -> bool:
    """diffusers then leaves tensors that hold no values in the weights' place."""
    hooks = (vars(module).get("_diffusers_hook") for module in model.modules())
    groups = (registry.get_hook("group_offloading") for registry in hooks if registry)
    return has_offloaded_layers(model) and any(h and h.group.offload_to_disk_path for h in groups)


def _shapes(model: nn.Module) -> set[tuple[str, torch.Size]]:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return {(key, tensor.shape) for key, tensor in model.state_dict().items() if key not in buffers}
