"""Telling what a model's name refers to, without torch and without the network."""

import enum
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from optpipe.errors import InputError, a_type, suggest
from optpipe.families.registry import RANDOM, find_preset, presets

_PACKAGE = Path(__file__).parent.parent
BUNDLED = {"demo": _PACKAGE / "demo", "demo-video": _PACKAGE / "demo_video"}
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_CONSOLIDATED = re.compile(r"consolidated(_ema)?\.\d+-of-(\d+)\.pth")


class Kind(enum.Enum):
    FOLDER = enum.auto()
    FILE = enum.auto()
    HUB = enum.auto()
    RANDOM = enum.auto()


@dataclass(frozen=True)
class Source:
    kind: Kind
    name: str
    """An absolute path, a hub id or `random:NAME`."""


def is_random(source: str) -> bool:
    return source.lower().startswith(RANDOM)


def most_layers(source: Source) -> int | None:
    """The depth of a model that `layers` can shorten."""
    return find_preset(source.name)[1].depth if source.kind is Kind.RANDOM else None


def _random_models() -> Iterator[str]:
    return (name for name, _, _ in presets())


def canonical_source(source: str) -> str:
    """A name that means the same model from any folder."""
    if source.lower() in BUNDLED or is_random(source):
        return source.lower()
    path = existing(source)
    return str(path) if path else source


def find(source: str | os.PathLike[str]) -> Source:
    if isinstance(source, str) and source.lower() in BUNDLED:
        return Source(Kind.FOLDER, str(BUNDLED[source.lower()]))
    if isinstance(source, str) and is_random(source):
        if source.lower() not in _random_models():
            hint = suggest(source, list(_random_models()))
            raise InputError(f"There is no model {source!r}. {hint}")
        return Source(Kind.RANDOM, source.lower())
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A model is named by a string or a path, not {a_type(source)}.")

    name = os.fspath(source)
    if path := existing(name):
        return _local(path)
    if isinstance(source, str) and _HUB_ID.fullmatch(name) and not _is_checkpoint(name):
        return Source(Kind.HUB, name)
    raise InputError(
        f"There is no file or folder {name!r}. A model is a folder, a checkpoint file, "
        f"a hub id (OWNER/NAME), {', '.join(BUNDLED)}, or one of {', '.join(_random_models())}."
    )


def find_vae(source: str | os.PathLike[str]) -> Source:
    advice = "vae= (--vae) takes a VAE's folder, a pipeline's folder or a hub id."
    try:
        found = find(source)
    except InputError:
        raise InputError(f"There is no VAE folder {str(source)!r}. {advice}") from None
    if found.kind not in (Kind.FOLDER, Kind.HUB):
        raise InputError(f"{source} is not a VAE's folder. {advice}")
    return found


def find_transformer(file: str | os.PathLike[str]) -> Path:
    path = existing(os.fspath(file))
    advice = "transformer= (--transformer) takes a .safetensors or .gguf file on this machine."
    if path is None or not path.is_file():
        raise InputError(f"There is no file {str(file)!r}. {advice}")
    if path.suffix.lower() not in (".safetensors", ".gguf"):
        why = "may be a pickle, which could run code" if _is_checkpoint(path.name) else "is neither"
        raise InputError(f"{advice} {path} {why}.")
    return path


def existing(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        if not name or not path.exists():
            return None
        # A file in the hub's cache is a link to a blob that has no suffix: keep the link's name.
        return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    except PermissionError:
        raise InputError(f"You have no permission to read {name!r}.") from None
    except (OSError, RuntimeError, ValueError):
        return None


def digest_of(*paths: Path | str) -> str:
    """The SHA-256 of the files' contents."""
    digest = hashlib.sha256()
    for path in paths:
        with Path(path).open("rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()


def _is_checkpoint(name: str) -> bool:
    return name.lower().endswith(CHECKPOINT_SUFFIXES)


def _consolidated_file(folder: Path) -> Path | None:
    """The weights in a folder that Large-DiT's training script wrote, the EMA ones if present."""
    files = [file for file in folder.glob("consolidated*") if _CONSOLIDATED.fullmatch(file.name)]
    return min(files, key=lambda file: ("_ema" not in file.name, file.name), default=None)


def _local(path: Path) -> Source:
    if path.is_dir() and not (path / "model_index.json").exists():
        path = _consolidated_file(path) or path
        if path.is_dir() and (path / "model_args.pth").exists():
            raise InputError(
                f"{path} has model_args.pth, but no weights beside it. "
                "Copy or download consolidated_ema.00-of-01.pth too."
            )
    if not path.exists():
        raise InputError(f"{path} is a link to a file that is gone. Copy or download it again.")
    if path.is_dir():
        return Source(Kind.FOLDER, str(path))
    if (shard := _CONSOLIDATED.fullmatch(path.name)) and int(shard[2]) > 1:
        raise InputError(
            f"{path} is one of {int(shard[2])} model-parallel shards. "
            "Use a checkpoint that was saved whole, as consolidated_ema.00-of-01.pth."
        )
    if path.is_file() and _is_checkpoint(path.name):
        return Source(Kind.FILE, str(path))
    raise InputError(
        f"{path} is not a checkpoint file ({', '.join(CHECKPOINT_SUFFIXES)}). "
        "Name the folder that holds model_index.json, or a language model's config.json."
    )
