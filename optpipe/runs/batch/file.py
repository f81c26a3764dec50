"""The rows of an inputs file, one at a time, with the columns that a model takes."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from optpipe.errors import InputError, abridge
from optpipe.runs.batch.cells import ALIASES, BARE, COLUMNS, Cells, parse_label, parse_seed, text_in
from optpipe.runs.batch.formats import Parser
from optpipe.runs.record import Rows

MAX_BYTES = 2**30
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1000


@dataclass(frozen=True)
class Row:
    number: int
    """Counted from 0."""
    line: int
    seed: int
    prompt: str | None = None
    label: str | None = None
    negative_prompt: str | None = None


class RowFile:
    """Reads a private copy, so the file may be a pipe, and may be edited during the run."""

    def __init__(self, path: Path, copy: IO[bytes], sha256: str) -> None:
        self.path = path
        self._sha256 = sha256
        self._parser = Parser(path, copy)
        self.at = self._parser.at
        self._names: dict[str, None] = {}
        self.count = 0
        for line, cells in self._parser.records():
            self.count += 1
            self._names |= dict.fromkeys(cells)
            with self.at(line):
                if self.count > MAX_ROWS:
                    raise InputError(f"The limit is {MAX_ROWS:,} rows. Split the file.")
                if len(self._names) > MAX_COLUMNS:
                    raise InputError(f"The limit is {MAX_COLUMNS:,} columns. Remove some.")
                if seed := text_in(cells, "seed"):
                    parse_seed(seed)
        if not self.count:
            raise InputError(f"{path} has no rows. Write a prompt or a label on each line.")

    def identity(self, first_seed: int) -> Rows:
        return Rows(str(self.path), self._sha256, self.count, first_seed)

    def rows(self, taken: tuple[str, ...], first_seed: int) -> Iterator[Row]:
        """`taken` names the columns that the model takes. Every row needs the first of them."""
        sources = self._sources(taken)
        for number, (line, cells) in enumerate(self._parser.records()):
            with self.at(line):
                values = {column: text_in(cells, name) for column, name in sources.items()}
                values[taken[0]] = values.get(taken[0]) or text_in(cells, BARE)
                if not values[taken[0]]:
                    raise InputError(self._why_missing(taken[0], sources.get(taken[0]), cells))
                own = values.pop("seed", "")
                seed = parse_seed(own) if own else (first_seed + number) % 2**63
                if "label" in values:
                    values["label"] = parse_label(values["label"])
            yield Row(number, line, seed, **values)

    def notes(self, taken: tuple[str, ...]) -> Iterator[str]:
        used = {BARE, *self._sources(taken).values()}
        if ignored := [name for name in self._names if name not in used]:
            yield (
                f"Ignored in {self.path}: {self._listed(ignored)}. "
                f"This model's columns are {', '.join(taken)}."
            )
        yield from self._parser.notes()

    def _why_missing(self, column: str, source: str | None, cells: Cells) -> str:
        others = [name for name in cells if ALIASES.get(name) == column]
        if others and source not in cells:
            return f"This row has {others[0]!r} where others have {source!r}. Use one name in all."
        found = self._listed(self._names)
        return f"This row has no {column}. Add one, or remove the row. Columns found: {found}."

    def _listed(self, names: Iterable[str]) -> str:
        return abridge((repr(name[:40]) for name in names), 8)

    def _sources(self, taken: tuple[str, ...]) -> dict[str, str]:
        """The file's name for each column. A column's own name wins over another word for it."""
        named = [*ALIASES.items(), *zip(COLUMNS, COLUMNS, strict=True)]
        return {column: name for name, column in named if column in taken and name in self._names}


@contextmanager
def open_rows(path: Path) -> Iterator[RowFile]:
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as copy:
        for chunk in _chunks(path):
            digest.update(chunk)
            copy.write(chunk)
            if copy.tell() > MAX_BYTES:
                raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20:,} MiB. Split it.")
        yield RowFile(path, copy, digest.hexdigest())


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(2**16), b"")
    except OSError as error:
        raise InputError(f"Cannot read --inputs {path}: {error.strerror}.") from None
