"""What `--lora PATH[:SCALE]` names, found and checked without torch."""

import importlib.util
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from optpipe.errors import InputError, abridge, first_line
from optpipe.loading.sources import digest_of, existing

MAX_LORAS = 16
PEFT_PREFIX = "base_model.model"


@dataclass(frozen=True)
class Lora:
    path: str
    scale: float
    sha256: str

    def __str__(self) -> str:
        return f"{self.path}:{self.scale!r}"


def find_loras(written: Sequence[str]) -> list[tuple[Path, float]]:
    if len(written) > MAX_LORAS:
        raise InputError(f"--lora is given {len(written)} times; the limit is {MAX_LORAS}.")
    found = [_find(text) for text in written]
    if found and importlib.util.find_spec("peft") is None:
        raise InputError("--lora needs peft, which is not installed. Run `pip install peft`.")
    return found


def identify_loras(written: Sequence[str]) -> list[Lora]:
    return [
        Lora(str(path), scale, digest_of(path, *filter(None, [peft_config(path)])))
        for path, scale in find_loras(written)
    ]


def keys_in(path: Path) -> list[str]:
    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} cannot be read as safetensors ({first_line(error)}). Other formats are "
            "pickles, which could run code. Download it again, or convert it."
        ) from None


def settings_in(path: Path) -> dict[str, object]:
    """The peft settings that diffusers keeps in a file's header."""
    with safe_open(path, "numpy") as file:
        packed = (file.metadata() or {}).get("lora_adapter_metadata", "{}")
    try:
        return dict(json.loads(packed))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"The settings in {path} are damaged. Download it again.") from None


def peft_config(path: Path) -> Path | None:
    """peft's own `save_pretrained` keeps an adapter's settings in a file beside its weights."""
    config = path.with_name("adapter_config.json")
    is_pefts = config.is_file() and all(key.startswith(PEFT_PREFIX) for key in keys_in(path))
    return config if is_pefts else None


def _find(text: str) -> tuple[Path, float]:
    path, scale = existing(text), "1"
    if path is None:  # A path may hold colons, so the whole text goes first.
        name, _, scale = text.rpartition(":")
        path = existing(name)
    if path is None:
        raise InputError(f"--lora {text[:300]!r} names no file. Write PATH or PATH:SCALE.")
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".safetensors")
        if len(files) != 1:
            held = abridge(file.name for file in files) or "no .safetensors file"
            raise InputError(f"{path} holds {held}. Name the LoRA's file.")
        path = files[0]
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a LoRA's .safetensors file.")
    if not any("lora" in key or "lokr" in key for key in keys_in(path)):
        raise InputError(f"{path} holds no LoRA weights. Name a LoRA, not a model.")
    return path, _scale(scale)


def _scale(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(scale := float(text)):
            return scale
    raise InputError(f"A --lora's scale is a number such as 0.8, not {text[:60]!r}.")
