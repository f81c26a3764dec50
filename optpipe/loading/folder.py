"""Any diffusers pipeline, from a folder or from the hub."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.utils import is_accelerate_available
from diffusers.utils import logging as diffusers_logging

from optpipe.errors import InputError, first_line
from optpipe.loading import hub
from optpipe.loading.components import diffusers_class, load_denoiser, load_scheduler, load_vae
from optpipe.loading.files import read_json
from optpipe.loading.options import Options
from optpipe.loading.sources import Kind, Source
from optpipe.models import LargeDiTModel, LargeDiTPipeline
from optpipe.runtime.target import DENOISER_NAMES, models_in

INDEX = "model_index.json"
_OWN_DENOISER = (LargeDiTModel.__module__, LargeDiTModel.__name__)


def load_folder(source: Source, options: Options) -> Any:
    on_hub = source.kind is Kind.HUB
    folder = hub.fetch_pipeline(source.name, read_index) if on_hub else Path(source.name)
    index = read_index(index_in(folder))
    components = components_in(index)
    if options.vae and "vae" not in components:
        raise InputError(f"{source.name} has no VAE to replace. Leave out vae= (--vae).")

    loaded = _load_checked(folder, components, options)
    # diffusers saves an absent text encoder, such as SD3's T5, but then asks for it.
    loaded |= {name: None for name, entry in index.items() if entry == [None, None]}
    is_own = index["_class_name"] == LargeDiTPipeline.__name__
    try:
        if isinstance(index.get("id2label"), dict):
            loaded["id2label"] = {int(label): name for label, name in index["id2label"].items()}
        with _no_progress_bar(), _without_bom(folder, index) as readable:
            pipe = (LargeDiTPipeline if is_own else diffusers.DiffusionPipeline).from_pretrained(
                str(readable),
                dtype=options.dtype,
                low_cpu_mem_usage=is_accelerate_available(),
                local_files_only=True,
                trust_remote_code=False,
                **loaded,
            )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"diffusers cannot load {source.name}: {first_line(error)}") from error
    pipe.register_to_config(_name_or_path=source.name)
    if "id2label" in index:
        pipe.register_to_config(id2label=index["id2label"])  # Or save_pretrained loses it.
    for model in models_in(pipe).values():
        model.eval()
    return pipe.to(options.device, silence_dtype_warnings=True)


def _load_checked(
    folder: Path, components: dict[str, tuple[str, str]], options: Options
) -> dict[str, Any]:
    """The denoiser, the VAE and the scheduler. diffusers only warns about keys that do not fit."""
    classes = {
        name: entry[1]
        for name, entry in components.items()
        if entry[0] == "diffusers" or entry == _OWN_DENOISER
    }
    loaded = {
        name: load_denoiser(_home(folder, name, "config.json"), classes[name], options)
        for name in DENOISER_NAMES
        if name in classes
    }
    if options.vae or "vae" in classes:
        vae = options.vae or Source(Kind.FOLDER, str(folder / "vae"))
        loaded["vae"] = load_vae(vae, options, _latent_channels(folder, loaded))
    if "scheduler" in classes:
        home = _home(folder, "scheduler", "scheduler_config.json")
        loaded["scheduler"] = load_scheduler(home, classes["scheduler"])
    return loaded


def _home(folder: Path, name: str, config: str) -> Path:
    """Early pipelines, such as google/ddpm-cifar10-32, keep every file beside the index."""
    return folder if not (folder / name).is_dir() and (folder / config).is_file() else folder / name


def index_in(folder: Path) -> Path:
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder} has no {INDEX}. Name the folder of a diffusers pipeline or of a language "
            "model, or a checkpoint file."
        )
    return folder / INDEX


def read_index(path: Path) -> dict[str, Any]:
    """Refuse an index that would make diffusers import anything but itself and transformers."""
    index = read_json(path)
    diffusers_class(index.get("_class_name"), diffusers.DiffusionPipeline, path)
    for name, (library, class_name) in components_in(index).items():
        is_own = name == "transformer" and (library, class_name) == _OWN_DENOISER
        is_plain = name.isidentifier() and library.isidentifier()
        # Stable Diffusion's safety checker, for one, is named by its module in diffusers.pipelines.
        is_known = library in ("diffusers", "transformers") or (
            is_plain and (Path(diffusers.__file__).parent / "pipelines" / library).is_dir()
        )
        code = path.parent / name / f"{library}.py"
        if not (is_own or (is_plain and is_known)) or code.exists():
            raise InputError(
                f"{path} takes {name!r} from {library!r}, which is custom code. "
                "optpipe loads only the classes of diffusers and transformers."
            )
    return index


def components_in(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and the class of each component that is present."""
    return {
        name: (entry[0], entry[1])
        for name, entry in index.items()
        if not name.startswith("_") and isinstance(entry, list) and len(entry) == 2
        if isinstance(entry[0], str)
    }


def _latent_channels(folder: Path, denoisers: dict[str, Any]) -> int | None:
    """Other denoisers' inputs may hold masks or packed patches, so their own VAE is the guide."""
    if isinstance(denoisers.get("transformer"), diffusers.DiTTransformer2DModel | LargeDiTModel):
        return denoisers["transformer"].config.in_channels
    config = folder / "vae" / "config.json"
    return read_json(config).get("latent_channels") if config.is_file() else None


@contextmanager
def _without_bom(folder: Path, index: dict[str, Any]) -> Iterator[Path]:
    """diffusers cannot read an index that an editor saved with a BOM, so give it a clean copy."""
    if json.detect_encoding((folder / INDEX).read_bytes()) == "utf-8":
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        Path(view, INDEX).write_text(json.dumps(index))
        for name in components_in(index):
            Path(view, name).symlink_to(folder / name, target_is_directory=True)
        yield Path(view)


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    was_enabled = diffusers_logging.is_progress_bar_enabled()
    diffusers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            diffusers_logging.enable_progress_bar()
