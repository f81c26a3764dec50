"""Printing. Everything is shown as plain text, so users' words are never read as markup."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNWRAPPED_WIDTH = 200


def plain(text: str, style: str = "") -> Text:
    """Control characters are spelt out, except for line breaks."""
    shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return Text("".join(shown), style=style)


def _print(content: Text | Table, stderr: bool = False) -> None:
    console = Console(stderr=stderr, highlight=False)
    if isinstance(content, Text):
        encodable = content.plain.encode(console.encoding, "backslashreplace")
        console.print(Text(encodable.decode(console.encoding), content.style), soft_wrap=True)
        return
    if not console.is_terminal:  # Keep each row of a log on one line.
        console.width = _UNWRAPPED_WIDTH
    with console.capture() as captured:
        console.print(content)
    lines = "".join(line.rstrip() + "\n" for line in captured.get().splitlines())
    console.file.write(lines.encode(console.encoding, "replace").decode(console.encoding))


def say(text: str = "", style: str = "") -> None:
    _print(plain(text, style))


def stream_to(file: TextIO) -> Callable[[str], None]:
    """Writes a model's text as it comes. Its tabs are kept too, since it may be code."""

    def write(text: str) -> None:
        shown = "\t".join(plain(part).plain for part in text.split("\t"))
        encoding = file.encoding or "utf-8"
        file.write(shown.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()

    return write


def progress(text: str) -> None:
    _print(plain(text, "dim"), stderr=True)


def warn(text: str, stderr: bool = False) -> None:
    _print(plain(f"Note: {text}", "yellow"), stderr)


def fail(text: str) -> None:
    _print(plain(text, "red"), stderr=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        grid.add_column(plain(header), overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    _print(grid)


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
