"""A pipeline's model_index.json, and the classes that it names."""

import importlib
from pathlib import Path
from typing import Any

import diffusers

from optpipe import models
from optpipe.errors import InputError
from optpipe.loading import hub
from optpipe.loading.files import read_json
from optpipe.loading.sources import Source

INDEX = "model_index.json"
_OWN_DENOISERS = {
    (kind.__module__, name)
    for name, kind in vars(models).items()
    if isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)
}


class Index:
    """One that would make diffusers import anything but itself and transformers is refused."""

    def __init__(self, source: Source) -> None:
        path = hub.fetch(source, INDEX)
        if not path.is_file():
            raise InputError(
                f"{source.name} has no {INDEX}. Name the folder of a diffusers pipeline or of a "
                "language model, or a checkpoint file."
            )
        self._name = source.name
        self.stated = read_json(path)
        named = self.stated.get("_class_name")
        self.pipeline_class = diffusers_class(named, diffusers.DiffusionPipeline, path)
        self._components = {
            name: entry
            for name, entry in self.stated.items()
            if not name.startswith("_") and isinstance(entry, list) and len(entry) == 2
            if isinstance(entry[0], str)
        }
        for name, (library, class_name) in self._components.items():
            is_own = name == "transformer" and (library, class_name) in _OWN_DENOISERS
            is_plain = name.isidentifier() and library.isidentifier()
            # Stable Diffusion's safety checker, for one, is named by its module of pipelines.
            is_known = library in ("diffusers", "transformers") or (
                is_plain and (Path(diffusers.__file__).parent / "pipelines" / library).is_dir()
            )
            code = path.parent / name / f"{library}.py"
            if not (is_own or (is_plain and is_known)) or code.exists():
                raise InputError(
                    f"{path} takes {name!r} from {library!r}, which is custom code. "
                    "optpipe loads only the classes of diffusers and transformers."
                )

    def folders(self, files: list[str]) -> dict[str, str]:
        """By component. Early pipelines, such as google/ddpm-cifar10-32, have no subfolders."""
        folders = {file.rpartition("/")[0] for file in files}
        is_flat = "config.json" in files or "scheduler_config.json" in files
        return {name: "" if is_flat and name not in folders else name for name in self._components}

    def class_of(self, component: str) -> Any:
        """None for an old name, which diffusers maps itself."""
        library, name = self._components[component]
        if library == "diffusers" or (library, name) in _OWN_DENOISERS:
            return diffusers_class(name, object, self._name)
        module = library if library == "transformers" else f"diffusers.pipelines.{library}"
        return getattr(importlib.import_module(module), name, None)


def diffusers_class(name: object, base: type, where: object) -> Any:
    """A class of diffusers, or one of the few that optpipe adds to it."""
    library = models if name in models.__all__ else diffusers
    found = getattr(library, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, base)):
        kind = "" if base is object else f" as a {base.__name__}"
        raise InputError(
            f"{where} names {name!r}, which diffusers {diffusers.__version__} does not have{kind}. "
            "optpipe runs no custom code."
        )
    return found
