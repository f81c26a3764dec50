"""Compiled graphs on disk: a folder for each, which appears and disappears in one rename."""

import hashlib
import json
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from optpipe import settings
from optpipe.atomic import partial_sibling

DEFAULT_MAX_GB = 10.0
_MANIFEST = "manifest.json"
_ABANDONED_AFTER_SECONDS = 3600

Key = dict[str, str]
"""Everything that a graph depends on, by part. `model` names what it is a graph of."""


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    folder: Path
    key: Key
    """Empty if the manifest cannot be read."""
    size: int
    last_used: float


class Store:
    def __init__(self, max_gb: float = DEFAULT_MAX_GB) -> None:
        self.root = settings.cache_dir().absolute() / "static"
        self.max_bytes = max_gb * 1e9

    def has(self, key: Key) -> bool:
        return os.path.isdir(self.root / digest(key))  # noqa: PTH112 (Path's may raise.)

    def find(self, key: Key) -> Path | None:
        """The entry's folder, with its checksums verified."""
        if not self.has(key):
            return None
        folder = self.root / digest(key)
        if not _is_intact(key, folder):
            raise ValueError("its checksum is wrong")
        with suppress(OSError):  # A read-only cache still serves.
            os.utime(folder)
        return folder

    def add(self, key: Key, files: Path) -> None:
        """Store a copy of the folder `files`. Of two processes that race, the first one wins."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self.root / digest(key)
        partial = partial_sibling(folder)
        try:
            partial.mkdir()
            for file in files.iterdir():
                shutil.copyfile(file, partial / file.name)
            (partial / _MANIFEST).write_text(json.dumps(_manifest(key, partial)))
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self.shrink()

    def discard(self, key: Key) -> None:
        with suppress(OSError):
            self._remove(self.root / digest(key))

    def why_missing(self, key: Key) -> str:
        """How `key` differs from the nearest entry for the same model."""
        differences = [
            _differing_parts(entry.key, key)
            for entry in self.entries()
            if entry.key.get("model") == key["model"]
        ]
        nearest = min(filter(None, differences), key=len, default=None)
        return f"{', '.join(nearest)} changed" if nearest else "no earlier entry"

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        entries = []
        for folder in self.root.glob("*"):
            if re.fullmatch("[0-9a-f]{32}", folder.name):
                with suppress(OSError):  # Another process has just removed it.
                    size = sum(file.stat().st_size for file in folder.iterdir())
                    entries.append(Entry(folder, _key_in(folder), size, folder.stat().st_mtime))
        return sorted(entries, key=lambda entry: -entry.last_used)

    def shrink(self) -> list[Entry]:
        """Remove the least recently used entries, down to the size limit."""
        total, excess = 0, []
        for entry in self.entries():
            if total + entry.size > self.max_bytes:
                excess.append(entry)
            else:
                total += entry.size
        for partial in self.root.glob(".partial-*"):
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(partial)
        return self.remove(excess)

    def damaged(self) -> list[Entry]:
        return [entry for entry in self.entries() if not _is_intact(entry.key, entry.folder)]

    def remove(self, entries: list[Entry]) -> list[Entry]:
        for entry in entries:
            self._remove(entry.folder)
        return entries

    def _remove(self, folder: Path) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(partial_sibling(folder)))


def _differing_parts(stored: Key, wanted: Key) -> list[str]:
    parts = [part for part in wanted if stored.get(part) != wanted[part]]
    # After the types' names comes a digest of every tensor's, which changes with their number too.
    names = {key.get("dtype", "").partition(" (")[0] for key in (stored, wanted)}
    return [part for part in parts if part != "dtype" or len(names) > 1 or len(parts) == 1]


def _manifest(key: Key, folder: Path) -> dict[str, object]:
    files = (file for file in folder.iterdir() if file.name != _MANIFEST)
    checksums = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    return {"key": key, "sha256": checksums}


def _key_in(folder: Path) -> Key:
    try:
        key = json.loads((folder / _MANIFEST).read_bytes())["key"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}
    return key if digest(key) == folder.name else {}


def _is_intact(key: Key, folder: Path) -> bool:
    try:
        return json.loads((folder / _MANIFEST).read_bytes()) == _manifest(key, folder)
    except (OSError, ValueError, RecursionError):
        return False
