"""Writing a commented profile, never in place of a file."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from optpipe.atomic import write_atomically
from optpipe.errors import InputError
from optpipe.profile.resolved import FORMAT_VERSION


def heading(description: str, model: str, dtype: str) -> str:
    keys = {"version": FORMAT_VERSION, "description": description, "model": model, "dtype": dtype}
    return yaml.safe_dump(keys, sort_keys=False, width=10_000)


def rule_item(name: str, options: dict[str, Any] | None) -> str:
    return f"- {name}: {inline(options)}" if options else f"- {name}"


def inline(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, default_flow_style=True, sort_keys=False, width=10_000).strip()


def comment(text: str, indent: str = "") -> Iterator[str]:
    legible = "".join(letter if letter.isprintable() else " " for letter in text)
    return (f"{indent}# {line}" for line in textwrap.wrap(legible, 92))


def check_new(path: Path, flag: str) -> None:
    try:
        taken = path.is_symlink() or path.exists()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    if taken:
        raise InputError(f"{path} exists, and is left as it is. Choose another {flag}.")


def write_new(path: Path, text: str, flag: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)  # Claims the name, should another process want it too.
        try:
            write_atomically(path, text.encode())
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another {flag}.") from None
