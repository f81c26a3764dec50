"""Calling `from_pretrained`: quietly, with errors in one line, and with no weight left random."""

import json
import logging
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from optpipe.errors import InputError, abridge, first_line
from optpipe.runtime.monitor import logger

Library = Literal["diffusers", "transformers"]

MAX_LAYERS = 1000
OWN_WAY = (
    "Load it with from_pretrained, then call optimize, or optpipe.compare to check and time it."
)
REMAP_ADVICE = "A profile's remap_keys rule can rename or drop a denoiser's keys."


@contextmanager
def quiet(library: Library) -> Iterator[None]:
    """Silence the library's bars and reports."""
    logs = import_module(f"{library}.utils.logging")
    had_bar, verbosity = logs.is_progress_bar_enabled(), logs.get_verbosity()
    logs.disable_progress_bar()
    logs.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bar:
            logs.enable_progress_bar()


@contextmanager
def calling(library: Library, name: object) -> Iterator[None]:
    """Quietly, and with its errors in one line."""
    try:
        with quiet(library):
            yield
    except (MemoryError, torch.OutOfMemoryError, InputError):
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"The weights of {name} are damaged, or hold Python objects, and unpickling those "
            "could run code. Download them again, or convert them to safetensors."
        ) from error
    except Exception as error:
        is_damage = isinstance(error, OSError | SafetensorError)
        fix = " Copy or download the model again." if is_damage else ""
        cause = first_line(error).rstrip(".")
        if isinstance(error, ImportError) and "not found in your environment. " in cause:
            cause, fix = cause.partition(". ")[0], " Install it with pip."  # The rest is cut short.
        raise InputError(f"{library} cannot load {name}: {cause}.{fix}") from error


def check_keys(info: Mapping[str, Any], name: object, advice: str = "") -> None:
    """The libraries only warn about missing weights, and leave them random."""
    missing, spare = sorted(info["missing_keys"]), sorted(info["unexpected_keys"])
    if (wrong := sorted(info["mismatched_keys"])) or missing:
        found = describe_misfits(missing, spare, wrong)
        raise InputError(f"The weights of {name} do not fit its config. {found} {advice}".strip())
    if spare:
        logger.warning("%s has keys that its model ignores: %s.", name, abridge(map(repr, spare)))


def describe_misfits(missing: Iterable[str], spare: Iterable[str], wrong: Iterable[Any]) -> str:
    """Each of `wrong` is a key, its shape, and the shape that the model has for it."""
    misfits = {
        "Missing": [*map(repr, missing)],
        "Left over": [*map(repr, spare)],
        "Of the wrong shape": [f"{key} is {list(a)}, not {list(b)}" for key, a, b in wrong],
    }
    return " ".join(f"{how}: {abridge(keys)}." for how, keys in misfits.items() if keys)


def transformers_config(config_class: Any, location: str | Path, **options: Any) -> Any:
    config = config_class.from_pretrained(location, trust_remote_code=False, **options)
    config._attn_implementation = config._experts_implementation = None  # They may name hub code.
    check_depth(getattr(config.get_text_config(), "num_hidden_layers", None), location)
    return config


def check_depth(layers: object, name: object) -> None:
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise InputError(f"{name} has {layers} layers; the limit is {MAX_LAYERS}.")


@contextmanager
def without_boms(folder: Path) -> Iterator[Path]:
    """The libraries cannot read JSON that an editor saved with a BOM, so give them clean copies."""
    marked = [path for path in folder.glob("*.json") if _has_bom(path)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path in marked:
                Path(view, path.name).write_text(json.dumps(json.loads(path.read_bytes())))
            else:
                Path(view, path.name).symlink_to(path, target_is_directory=path.is_dir())
        yield Path(view)


def _has_bom(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"
