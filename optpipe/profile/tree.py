"""A profile's raw values, each with its place, read from a YAML file or from a dict."""

from __future__ import annotations

import contextlib
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from optpipe.encoding import encoding_of
from optpipe.errors import ProfileError

MAX_SIZE = 256 * 1024
"""Bytes in a file, and characters once its aliases are expanded."""
MAX_DEPTH = 16

# Text copied from a web page has no-break spaces, which YAML would make part of a key.
_LAYOUT_SPACES = re.compile(r"(?:^|(?<=[-:,]))[ \xa0]+", re.MULTILINE)
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}
_SYNTAX_ADVICE = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the Markdown fence.",
    "escape": "Put patterns and Windows paths in single quotes.",
    "mapping values": "Check the indentation, and put text that holds ': ' in quotes. "
    "A rule with options needs a colon after its name.",
    "another document": "A profile is one document: remove the `---`.",
}


def error_at(place: str, message: str) -> ProfileError:
    """The message may quote the profile, whose control characters must not reach a terminal."""
    text = f"{place}: {message}"
    return ProfileError("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))


def quote(text: str) -> str:
    return f"'{text[:60]}...'" if len(text) > 60 else f"'{text}'"


@dataclass(frozen=True)
class Value:
    data: bool | int | float | str | list[Value] | dict[str, Entry] | None
    place: str
    """`file:line`, or a path into a dict."""
    spelling: str | None = None
    """How an unquoted scalar was written: where text is wanted, `1.10` and `no` are text."""

    def error(self, message: str) -> ProfileError:
        return error_at(self.place, message)

    def describe(self) -> str:
        if isinstance(self.data, list | dict):
            return "a list" if isinstance(self.data, list) else "a mapping"
        if self.data is None:
            return "an empty value"
        if self.spelling is None and isinstance(self.data, str):
            return f"the text {quote(self.data)}"
        return quote(self.spelling or str(self.data))


@dataclass(frozen=True)
class Entry:
    """A key of a mapping, where the key stands, and its value."""

    key: str
    place: str
    value: Value

    def error(self, message: str) -> ProfileError:
        return error_at(self.place, message)


def index_entries(entries: Iterable[Entry], *, ignore_case: bool) -> dict[str, Entry]:
    indexed: dict[str, Entry] = {}
    for entry in entries:
        first = indexed.setdefault(entry.key.lower() if ignore_case else entry.key, entry)
        if first is not entry:
            raise entry.error(f"{quote(entry.key)} is already given at {first.place}. Keep one.")
    return indexed


class _Limits:
    """Aliases and shared objects can make a small source expand without end."""

    def __init__(self) -> None:
        self._size = 0

    def count(self, data: object, place: str, depth: int) -> None:
        _check_depth(place, depth)
        self._size += 1 + (len(data) if isinstance(data, str) else 0)
        if self._size > MAX_SIZE:
            raise error_at(
                place, f"The profile expands to more than {MAX_SIZE} characters. Repeat less."
            )


def _check_depth(place: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise error_at(place, f"Values nest more than {MAX_DEPTH} deep, or contain themselves.")


def read_dict(source: object) -> Value:
    limits = _Limits()

    def read(data: Any, place: str, depth: int) -> Value:
        limits.count(data, place, depth)
        if data is None or isinstance(data, bool | str):
            return Value(data, place)
        if isinstance(data, os.PathLike):
            return Value(os.fsdecode(data), place)
        if isinstance(data, numbers.Real):
            return Value(int(data) if isinstance(data, numbers.Integral) else float(data), place)
        if isinstance(data, list | tuple):
            return Value([read(v, f"{place}[{i}]", depth + 1) for i, v in enumerate(data)], place)
        if isinstance(data, Mapping):
            return Value({key: entry(key, v, place, depth + 1) for key, v in data.items()}, place)
        raise error_at(
            place,
            f"A profile cannot hold a {type(data).__name__}. "
            "Use text, numbers, booleans, lists and dicts.",
        )

    def entry(key: object, data: object, parent: str, depth: int) -> Entry:
        if not isinstance(key, str):
            raise error_at(parent, f"Keys must be text, not {type(key).__name__}.")
        place = f"{parent}[{quote(key)}]"
        limits.count(key, place, depth)
        return Entry(key, place, read(data, place, depth))

    return read(source, "profile", 0)


def read_yaml(text: str, path: Path | str) -> Value:
    limits = _Limits()

    def read(node: yaml.Node, depth: int) -> Value:
        place = f"{path}:{node.start_mark.line + 1}"
        limits.count(node.value, place, depth)
        if isinstance(node, yaml.SequenceNode):
            return Value([read(item, depth + 1) for item in node.value], place)
        if isinstance(node, yaml.MappingNode):
            entries = (entry(key, value, depth + 1) for key, value in node.value)
            return Value(index_entries(entries, ignore_case=False), place)
        if isinstance(node, yaml.ScalarNode) and node.style is None:
            return Value(unquoted_scalar(node.value), place, node.value)
        return Value(node.value, place)

    def entry(key_node: yaml.Node, value_node: yaml.Node, depth: int) -> Entry:
        key = read(key_node, depth)
        if not isinstance(key_node, yaml.ScalarNode):
            raise key.error(f"A key must be text, not {key.describe()}. Put it in single quotes.")
        if key.spelling == "<<":
            raise key.error("Profiles take no YAML merge keys. Use `extends`.")
        return Entry(key_node.value, key.place, read(value_node, depth))

    text = _LAYOUT_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    return read(_compose(text, path), 0)


def unquoted_scalar(text: str) -> bool | int | float | str | None:
    """As people mean it. PyYAML would read `1e-3` as text, `010` as 8 and `1:30` as 90."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        return float(text)
    return text


def read_file(path: Path) -> Value:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise error_at(str(path), f"It cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_SIZE:
        raise error_at(str(path), f"It is over {MAX_SIZE // 1024} KiB, the limit for a profile.")
    encoding = encoding_of(raw)
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise error_at(f"{path}:{line}", "This is not UTF-8 text. Save it as UTF-8.") from None
    return read_yaml(text, path)


def _compose(text: str, path: Path | str) -> yaml.Node:
    class Loader(yaml.SafeLoader):
        depth = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            event = self.peek_event()
            place = f"{path}:{event.start_mark.line + 1}"
            if tag := getattr(event, "tag", None):
                written = quote(re.sub("^tag:yaml.org,2002:", "!!", tag))
                raise error_at(place, f"Profiles hold plain data only. Remove the tag {written}.")
            _check_depth(place, self.depth)
            self.depth += 1
            node = super().compose_node(parent, index)
            self.depth -= 1
            return node

    try:
        root = yaml.compose(text, Loader)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise error_at(
            f"{path}:{line}",
            f"YAML does not allow the character U+{error.character:04X}. "
            "Remove it, and save the file as UTF-8.",
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, path) from None
    except ProfileError:
        raise
    except (ValueError, OverflowError):  # PyYAML passes any \U escape to chr().
        raise error_at(str(path), f"An escape is invalid. {_SYNTAX_ADVICE['escape']}") from None
    if root is None:
        raise error_at(f"{path}:1", "The profile is empty. For no rules, write `rules: []`.")
    return root


def _syntax_error(error: yaml.MarkedYAMLError, path: Path | str) -> ProfileError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    context = error.context
    if context and error.context_mark and error.context_mark.line + 1 != line:
        context += f" from line {error.context_mark.line + 1}"
    problem = ", ".join(part for part in (context, error.problem) if part)
    advice = (advice for clue, advice in _SYNTAX_ADVICE.items() if clue in problem)
    fix = next(advice, "Check the indentation, quotes and brackets.")
    return error_at(f"{path}:{line}", f"Invalid YAML: {problem}. {fix}")
