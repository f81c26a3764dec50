"""Dropping, renaming, splitting and joining a checkpoint's keys by regular expressions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import yaml

from optpipe.errors import InputError, suggest

if TYPE_CHECKING:
    from torch import Tensor

Accepts = Callable[[str], bool]
"""Whether the model has a place for a key."""

_PRESETS = Path(__file__).parent / "presets"


class Change(NamedTuple):
    """A key as the model has it (as the file had it, if dropped), and what was done to it."""

    key: str
    action: str


class _Entry(NamedTuple):
    tensor: Tensor
    origin: str
    """The key in the file, for messages."""
    action: str = ""


@dataclass(frozen=True)
class KeyMap:
    """One set of patterns. They act in the order of the fields."""

    drop: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    split: dict[str, list[str]] = field(default_factory=dict)
    join: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for pattern in self.drop:
            _check("drop", pattern, "")
        for pattern, name in self.rename.items():
            _check("rename", pattern, name)
        for pattern, names in self.split.items():
            if len(set(names)) != len(names) or len(names) < 2:
                raise ValueError(f"split: '{pattern}' needs two or more different names")
            for name in names:
                _check("split", pattern, name)
        for name, patterns in self.join.items():
            if len(set(patterns)) != len(patterns) or len(patterns) < 2:
                raise ValueError(f"join: '{name}' needs two or more different patterns")
            for pattern in patterns:
                _check("join", pattern, name)

    def drops(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self.drop)

    def renamed(self, key: str) -> str:
        for pattern, name in self.rename.items():
            key = _substitute(pattern, name, key)
        return key

    def parts(self, key: str) -> list[str]:
        for pattern, names in self.split.items():
            if re.search(pattern, key):
                return [_substitute(pattern, name, key) for name in names]
        return [key]

    def whole(self, key: str) -> tuple[str, list[str], int] | None:
        """The name that `key` is joined into, the patterns of that join, and its place in them."""
        for name, patterns in self.join.items():
            for place, pattern in enumerate(patterns):
                if re.search(pattern, key):
                    return _substitute(pattern, name, key), patterns, place
        return None

    def regrouped(self, key: str) -> list[str]:
        """Where a key's rows are after splitting and joining."""
        return [whole[0] if (whole := self.whole(part)) else part for part in self.parts(key)]


@functools.cache
def load_preset(name: str) -> KeyMap:
    presets = {path.stem: path for path in _PRESETS.glob("*.yaml")}
    if name.lower() not in presets:
        raise ValueError(f"there is no preset '{name}'. {suggest(name, presets)}")
    return KeyMap(**yaml.safe_load(presets[name.lower()].read_bytes()))


@dataclass
class Remapped:
    weights: dict[str, Tensor]
    changes: tuple[Change, ...]
    used: list[KeyMap]
    """The maps that changed something."""


def remap(weights: dict[str, Tensor], maps: Sequence[KeyMap], accepts: Accepts) -> Remapped:
    """Apply each map in turn. Only joins copy data; `weights` itself is left as it is."""
    entries = {key: _Entry(tensor, key) for key, tensor in weights.items()}
    dropped: list[Change] = []
    used = []
    for position, keymap in enumerate(maps):
        before = entries
        dropped += [Change(e.origin, "dropped") for key, e in before.items() if keymap.drops(key)]
        entries = {key: entry for key, entry in before.items() if not keymap.drops(key)}
        fits = functools.partial(_fits, maps=maps[position:], accepts=accepts)
        entries = _collect(_rename(entries, keymap, fits))
        entries = _collect(_split(entries, keymap))
        entries = _collect(_join(entries, keymap))
        if len(entries) != len(before) or any(before.get(k) is not e for k, e in entries.items()):
            used.append(keymap)
    changed = [Change(key, entry.action) for key, entry in entries.items() if entry.action]
    tensors = {key: entry.tensor for key, entry in entries.items()}
    return Remapped(tensors, (*changed, *dropped), used)


def remapped_keys(keys: Iterable[str], maps: Sequence[KeyMap]) -> list[str]:
    """The names that the maps would give, before any model is known."""
    names = list(keys)
    for keymap in maps:
        kept = [key for key in names if not keymap.drops(key)]
        names = [name for key in kept for name in keymap.regrouped(keymap.renamed(key))]
    return names


def _fits(key: str, maps: Sequence[KeyMap], accepts: Accepts) -> bool:
    """Whether a key that the first map has just renamed ends in the model, or is dropped."""
    first, *later = maps
    return all(
        accepts(name)
        or (bool(later) and (later[0].drops(name) or _fits(later[0].renamed(name), later, accepts)))
        for name in first.regrouped(key)
    )


def _rename(
    entries: dict[str, _Entry], keymap: KeyMap, fits: Accepts
) -> Iterator[tuple[str, _Entry]]:
    for key, entry in entries.items():
        name = keymap.renamed(key)
        # A key that was converted before must not get its prefix twice.
        if name == key or (fits(key) and not fits(name)):
            yield key, entry
        else:
            yield name, entry._replace(action="renamed")


def _split(entries: dict[str, _Entry], keymap: KeyMap) -> Iterator[tuple[str, _Entry]]:
    for key, entry in entries.items():
        names, shape = keymap.parts(key), list(entry.tensor.shape)
        if len(names) == 1:
            yield key, entry
            continue
        if not shape or shape[0] % len(names):
            raise InputError(
                f"remap_keys cannot split {entry.origin}, of shape {shape}, "
                f"into {len(names)} equal sets of rows."
            )
        for name, rows in zip(names, entry.tensor.tensor_split(len(names)), strict=True):
            yield name, _Entry(rows, entry.origin, "split")


def _join(entries: dict[str, _Entry], keymap: KeyMap) -> Iterator[tuple[str, _Entry]]:
    groups: dict[tuple[str, tuple[str, ...]], dict[int, _Entry]] = {}
    for key, entry in entries.items():
        if (whole := keymap.whole(key)) is None:
            yield key, entry
            continue
        name, patterns, place = whole
        group = groups.setdefault((name, tuple(patterns)), {})
        if place in group:
            raise _collision(group[place], entry, f"part {place + 1} of {name}")
        group[place] = entry
    for (name, wanted), group in groups.items():
        yield name, _concatenate(name, wanted, group)


def _concatenate(name: str, patterns: Sequence[str], group: dict[int, _Entry]) -> _Entry:
    import torch

    parts = [group[place] for place in sorted(group)]
    origin = " + ".join(part.origin for part in parts)
    for place, pattern in enumerate(patterns):
        if place not in group:
            raise InputError(
                f"remap_keys cannot join {name}: it has {origin}, but no key for '{pattern}'."
            )
    shapes = [list(part.tensor.shape) for part in parts]
    if not all(shape and shape[1:] == shapes[0][1:] for shape in shapes):
        raise InputError(f"remap_keys cannot join the rows of {origin}: their shapes are {shapes}.")
    return _Entry(torch.cat([part.tensor for part in parts]), origin, "joined")


def _collect(named: Iterator[tuple[str, _Entry]]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for name, entry in named:
        if name in entries:
            raise _collision(entries[name], entry, name)
        entries[name] = entry
    return entries


def _collision(first: _Entry, second: _Entry, name: str) -> InputError:
    return InputError(
        f"remap_keys sends both {first.origin} and {second.origin} to {name}. "
        "Drop one of them, or narrow the pattern."
    )


def _substitute(pattern: str, name: str, key: str) -> str:
    """`re.sub`, except that `(.*)` does not match a second time at the end of the key."""
    previous_end = -1

    def expand(match: re.Match[str]) -> str:
        nonlocal previous_end
        is_echo = match.end() == previous_end
        previous_end = match.end()
        return "" if is_echo else match.expand(name)

    return re.sub(pattern, expand, key)


def _check(option: str, pattern: str, name: str) -> None:
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{option}: '{pattern}' is not a regular expression: {error}") from None
    try:
        compiled.sub(name, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"{option}: '{name}' does not fit '{pattern}': {error}") from None
