"""A model built from its configs alone, on the meta device: every module, and no weights."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch

from optpipe.errors import InputError, first_line
from optpipe.loading import hub, is_language_model, load_source
from optpipe.loading.components import diffusers_class, load_scheduler
from optpipe.loading.files import MAX_LAYERS, read_json
from optpipe.loading.folder import INDEX, components_in, index_in, read_index
from optpipe.loading.networks import build_empty
from optpipe.loading.options import Options
from optpipe.loading.sources import Kind, Source
from optpipe.loading.text_to_image import ARCHITECTURES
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
        return load_source(source, replace(options, device=_META))
    try:
        return _pipeline(source, options.dtype)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{source.name} cannot be built from its configs: {first_line(error)}"
        ) from error


def pipeline_class(source: Source) -> Any:
    """What `load` will return, if that can be told without loading. Otherwise None."""
    if source.name in ARCHITECTURES:
        return getattr(diffusers, ARCHITECTURES[source.name].pipeline)
    return _index(source)[1] if source.kind in (Kind.FOLDER, Kind.HUB) else None


def _index(source: Source) -> tuple[dict[str, Any], Any]:
    on_hub = source.kind is Kind.HUB
    path = hub.fetch_first(source.name, INDEX) if on_hub else index_in(Path(source.name))
    index = read_index(path)
    return index, diffusers_class(index["_class_name"], diffusers.DiffusionPipeline, path)


def _pipeline(source: Source, dtype: torch.dtype) -> Any:
    index, kind = _index(source)
    slots = inspect.signature(kind).parameters
    parts: dict[str, Any] = {
        name: None for name, slot in slots.items() if slot.default is slot.empty
    }
    parts |= {name: value for name, value in index.items() if isinstance(value, bool)}
    for name, (library, class_name) in components_in(index).items():
        parts[name] = _component(library, class_name, partial(_config_path, source, name), dtype)
    if "requires_safety_checker" in slots:  # It would ask for an image processor.
        parts |= {"requires_safety_checker": False, "feature_extractor": _Unbuilt()}
    return kind(**{name: part for name, part in parts.items() if name in slots})


class _Unbuilt:
    """Stands for a component that a constructor insists on, and that no rule reads."""


def _config_path(source: Source, component: str, file: str) -> Path:
    """Early pipelines keep every file beside the index."""
    if source.kind is Kind.HUB:
        return hub.fetch_first(source.name, f"{component}/{file}", file)
    own, shared = Path(source.name, component, file), Path(source.name, file)
    return shared if shared.is_file() and not own.parent.is_dir() else own


def _component(library: str, name: str, locate: Callable[[str], Path], dtype: torch.dtype) -> Any:
    """None for a tokenizer or a processor. `read_index` has vouched for the library."""
    if name.endswith("Scheduler"):
        return load_scheduler(locate("scheduler_config.json").parent, name)
    if any(word in name for word in ("Tokenizer", "Processor", "Extractor")):
        return None
    is_top_level = library in ("diffusers", "transformers") or "." in library
    module = importlib.import_module(library if is_top_level else f"diffusers.pipelines.{library}")
    model_class, path = getattr(module, name), locate("config.json")
    stated = read_json(path)
    with _META:
        if issubclass(model_class, diffusers.ModelMixin):
            return build_empty(model_class, stated, dtype, str(path.parent))
        # `attn_implementation` and its like may name code on the hub.
        settings = {key: value for key, value in stated.items() if "_implementation" not in key}
        config = model_class.config_class.from_dict(settings)
        if getattr(config, "num_hidden_layers", 0) > MAX_LAYERS:
            raise InputError(f"{path.parent} has more than {MAX_LAYERS} layers, the limit.")
        return model_class._from_config(config, dtype=dtype).eval()
