"""An export's manifest: what the folder holds, and the checksums that show it to be whole."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from optpipe.errors import InputError, first_line

MANIFEST = "optpipe.json"
FORMAT_VERSION = 1
SHARDS = "optpipe-*.safetensors"
MAX_JSON_BYTES = 64 * 2**20
_AGAIN = "Copy the export again, or make a new one."
_READ_BY_LIBRARIES = (".json", ".safetensors", ".bin", ".jinja", ".model")

Dtype = Literal["float32", "float16", "bfloat16"]


@dataclass(frozen=True)
class Original:
    """The arguments of `load` that gave the unquantized model."""

    source: str
    heads: int | None = None
    vae: str | None = None
    layers: int | None = None
    variant: str | None = None
    transformer: str | None = None


@dataclass(frozen=True)
class Layer:
    format: str
    dtype: Dtype
    checksums: list[int] | None
    """Of the unquantized weight, by which `diff` knows the original."""


@dataclass(frozen=True)
class Network:
    dtype: Dtype
    layers: dict[str, Layer]
    """The quantized ones, by path."""
    tied: dict[str, str]
    """From a tensor's other names to the one under which it is stored."""
    saved_buffers: list[str]
    """Those that `state_dict` lists."""
    attention: Literal["eager", "sdpa"] | None


@dataclass(frozen=True)
class File:
    size: int
    sha256: str
    json_sha256: str | None = None
    """Of its values, which other line endings or indents leave alone."""


@dataclass(frozen=True)
class Manifest:
    profile_name: str
    profile: dict[str, Any]
    dtype: Dtype
    original: Original | None
    versions: dict[str, str]
    networks: dict[str, Network]
    files: dict[str, File]

    @property
    def is_quantized(self) -> bool:
        return any(network.layers for network in self.networks.values())


def describe_files(folder: Path) -> dict[str, File]:
    def describe(path: Path) -> File:
        return File(path.stat().st_size, _digest(path), _json_digest(path))

    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        names = (path.relative_to(folder).as_posix() for path in paths)
        return dict(zip(names, pool.map(describe, paths), strict=True))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(manifest)}
    content["checksum"] = _digest_of_values(content, sort_keys=True)
    (folder / MANIFEST).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def find_manifest(folder: Path) -> Manifest | None:
    """None if the folder is no export. `check_files` checks the rest."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        if any(folder.glob(SHARDS)) or any(folder.glob(f"*/{SHARDS}")):
            raise InputError(
                f"{path} is missing, and {folder} holds an export's weights. "
                "Name the export's own folder, or copy it again."
            )
        return None
    try:
        content = _read_json(path)
        version = msgspec.convert(content, _Versioned).format_version
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. {_AGAIN}") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this optpipe reads up to {FORMAT_VERSION}. "
            "Upgrade optpipe."
        )
    if content.pop("checksum", None) != _digest_of_values(content, sort_keys=True):
        raise InputError(f"{path} has been edited: it does not match its own checksum. {_AGAIN}")
    try:
        manifest = msgspec.convert(content, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}. {_AGAIN}") from None
    if any(Path(name).anchor or ".." in Path(name).parts for name in manifest.files):
        raise InputError(f"{path} lists a file outside its folder. {_AGAIN}")
    return manifest


@dataclass
class _Versioned:
    format_version: int


def check_files(folder: Path, manifest: Manifest, weights: bool = True) -> None:
    """Without `weights`, those are checked only by their sizes, which is quick."""

    def check(name: str) -> None:
        path, stated = folder / name, manifest.files[name]
        if not path.is_file():
            raise InputError(f"{path} is missing. {_AGAIN}")
        size = path.stat().st_size
        is_spared = not weights and path.suffix == ".safetensors"
        try:
            if size == stated.size and (is_spared or _digest(path) == stated.sha256):
                return
            if stated.json_sha256 and _json_digest(path) == stated.json_sha256:
                return
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        how = f"has {size:,} bytes, not {stated.size:,}" if size != stated.size else "has changed"
        raise InputError(f"{path} is truncated or edited: it {how}. {_AGAIN}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(check, manifest.files))
    known = {folder / name for name in (MANIFEST, *manifest.files)}
    homes = {path.parent for path in known}
    homes |= {more for home in homes if (more := home / "additional_chat_templates").is_dir()}
    for path in sorted(path for home in homes for path in home.iterdir()):
        if path.suffix in _READ_BY_LIBRARIES and path not in known and path.name[0] != ".":
            raise InputError(f"{path} is no part of the export, and could change it. Move it out.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_json(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"it is not a file of at most {MAX_JSON_BYTES // 2**20} MB")
    return json.loads(path.read_bytes())


def _json_digest(path: Path) -> str | None:
    try:
        return _digest_of_values(_read_json(path)) if path.suffix == ".json" else None
    except (ValueError, RecursionError):
        return None


def _digest_of_values(content: object, sort_keys: bool = False) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=sort_keys).encode()).hexdigest()
