"""A model built from its configs alone, on the meta device: every module, and no weights."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import PreTrainedModel

from optpipe.errors import explained
from optpipe.families.declaration import import_class
from optpipe.families.registry import find_preset
from optpipe.loading import hub, is_language_model, load_source
from optpipe.loading.components import load_scheduler
from optpipe.loading.files import read_json
from optpipe.loading.index import Index
from optpipe.loading.libraries import transformers_config, without_boms
from optpipe.loading.networks import build_empty
from optpipe.loading.options import Options
from optpipe.loading.sources import Kind, Source
from optpipe.runtime.target import models_in

_META = torch.device("meta")


def load_skeleton(source: Source, options: Options) -> Any:
    """A checkpoint file has no config, so it is loaded, and its weights are then dropped."""
    if source.kind is Kind.FILE:
        pipe = load_source(source, replace(options, device=torch.device("cpu")))
        for model in models_in(pipe).values():
            model.to_empty(device=_META)
        return pipe
    if source.kind is Kind.RANDOM or is_language_model(source):
        return load_source(source, replace(options, device=_META, export=None))
    with explained(f"{source.name} cannot be built from its configs"):
        return _pipeline(source, options.dtype)


def pipeline_class(source: Source) -> Any:
    """What `load` will return, if that can be told without loading. Otherwise None."""
    if source.kind is Kind.RANDOM:
        return import_class(find_preset(source.name)[1].pipeline)
    return Index(source).pipeline_class if source.kind in (Kind.FOLDER, Kind.HUB) else None


def pipeline_settings(source: Source) -> dict[str, Any]:
    """The config of a pipeline whose class `pipeline_class` can tell."""
    is_random = source.kind is Kind.RANDOM
    return find_preset(source.name)[1].settings if is_random else Index(source).stated


def _pipeline(source: Source, dtype: torch.dtype) -> Any:
    index = Index(source)
    slots = inspect.signature(index.pipeline_class).parameters
    parts: dict[str, Any] = {
        name: None for name, slot in slots.items() if slot.default is slot.empty
    }
    parts |= {name: value for name, value in index.stated.items() if isinstance(value, bool)}
    for name, home in index.folders(hub.list_files(source)).items():
        parts[name] = _component(index.class_of(name), source, home, dtype)
    if "requires_safety_checker" in slots:  # It would ask for an image processor.
        parts |= {"requires_safety_checker": False, "feature_extractor": _Unbuilt()}
    return index.pipeline_class(**{name: part for name, part in parts.items() if name in slots})


class _Unbuilt:
    """Stands for a component that a constructor insists on, and that no rule reads."""


def _component(kind: Any, source: Source, home: str, dtype: torch.dtype) -> Any:
    """None for a tokenizer or a processor."""
    if kind is None:
        return None
    if issubclass(kind, diffusers.SchedulerMixin):
        return load_scheduler(kind, hub.fetch(source, Path(home, kind.config_name).as_posix()))
    if not issubclass(kind, diffusers.ModelMixin | PreTrainedModel):
        return None
    path = hub.fetch(source, Path(home, "config.json").as_posix())
    stated = read_json(path)
    with _META:
        if issubclass(kind, diffusers.ModelMixin):
            return build_empty(kind, stated, dtype, str(path.parent))
        with without_boms(path.parent) as readable:
            config = transformers_config(kind.config_class, readable)
        return kind._from_config(config, dtype=dtype).eval()
