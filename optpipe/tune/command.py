"""The commands that repeat a request."""

import os
import shlex
from dataclasses import fields
from pathlib import Path

from optpipe.paths import shareable, without_folders
from optpipe.runs.request import Request, flag_of


def run_command(request: Request, profile: Path) -> str:
    """One line of printable characters, for a shell."""
    words = ["optpipe", "run", "--profile", str(profile), *request_flags(request)]
    return " ".join(map(_quoted, words))


def command_to_share(arguments: list[str]) -> str:
    """Likewise, but with no folder of this machine."""
    return " ".join(_quoted(_without_folder(word)) for word in ["optpipe", *arguments])


def request_flags(request: Request) -> list[str]:
    words = []
    for field in fields(request):
        value = getattr(request, field.name)
        if field.name == "benchmark" or value == field.default:
            continue
        if isinstance(value, list):
            value = "x".join(map(str, value))
        for item in value if isinstance(value, tuple) else [value]:
            words += [flag_of(field.name)] if item is True else [flag_of(field.name), str(item)]
    return words


def _without_folder(word: str) -> str:
    """A whole path, or one that is an argument's value, may hold spaces."""
    name, equals, value = ("", "", word) if Path(word).is_absolute() else word.partition("=")
    return without_folders(name + equals + shareable(value))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    spelt = (
        letter
        if letter.isprintable() and letter not in "\\'!"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(letter))
        for letter in word
    )
    return f"$'{''.join(spelt)}'"
