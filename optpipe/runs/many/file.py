"""Reading the rows of an inputs file, one at a time: lines of text, CSV or JSON."""

import codecs
import csv
import hashlib
import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from optpipe.errors import InputError, abridge, first_line
from optpipe.runs.record import Rows

MAX_BYTES = 2**30
MAX_ROWS = 1_000_000
MAX_LINE = 1_000_000
MAX_COLUMNS = 1000
MAX_ARRAY = 20_000_000
"""Characters of a JSON array, which is read whole."""
HEADER_LINES = 20
"""A header may follow a title, within so many lines."""
COLUMNS = ("prompt", "label", "seed", "negative_prompt")
_ALIASES = {"text": "prompt", "caption": "prompt", "class": "label", "negative": "negative_prompt"}
_BARE = ""
"""The column of a line that names none."""
_NO_DELIMITER = "\0"
_SELDOM_QUOTED = ("\t", _NO_DELIMITER)
"""Files of these delimiters are often written with no quoting at all."""
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Cells = dict[str, Any]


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
        self._copy = copy
        self._names: dict[str, None] = {}
        self._title_lines = 0
        self._doubt = ""
        """The first place that may have been meant otherwise than it is read."""
        self.count = 0
        for line, cells in self._records():
            self.count += 1
            self._names |= dict.fromkeys(cells)
            with self.at(line):
                if self.count > MAX_ROWS:
                    raise InputError(f"The limit is {MAX_ROWS:,} rows. Split the file.")
                if len(self._names) > MAX_COLUMNS:
                    raise InputError(f"The limit is {MAX_COLUMNS:,} columns. Remove some.")
                if seed := _text(cells, "seed"):
                    _seed(seed)
        if not self.count:
            raise InputError(f"{path} has no rows. Write a prompt or a label on each line.")

    def identity(self, first_seed: int) -> Rows:
        return Rows(str(self.path), self._sha256, self.count, first_seed)

    def rows(self, taken: tuple[str, ...], first_seed: int) -> Iterator[Row]:
        """`taken` names the columns that the model takes. Every row needs the first of them."""
        sources = self._sources(taken)
        for number, (line, cells) in enumerate(self._records()):
            with self.at(line):
                values = {column: _text(cells, name) for column, name in sources.items()}
                values[taken[0]] = values.get(taken[0]) or _text(cells, _BARE)
                if not values[taken[0]]:
                    raise InputError(self._why_missing(taken[0], sources.get(taken[0]), cells))
                own = values.pop("seed", "")
                seed = _seed(own) if own else (first_seed + number) % 2**63
            if "label" in values:
                values["label"] = re.sub(r"^([0-9]+)[.,]0*$", r"\1", values["label"])
            yield Row(number, line, seed, **values)

    def notes(self, taken: tuple[str, ...]) -> Iterator[str]:
        used = {_BARE, *self._sources(taken).values()}
        if ignored := [name for name in self._names if name not in used]:
            yield (
                f"Ignored in {self.path}: {self._listed(ignored)}. "
                f"This model's columns are {', '.join(taken)}."
            )
        if self._title_lines:
            yield f"Ignored in {self.path}: what is above the header, to line {self._title_lines}."
        if self._doubt:
            yield f"{self.path}, {self._doubt}"

    @contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Puts the place in an error."""
        try:
            yield
        except InputError as error:
            raise self._error(line, str(error)) from None

    def _error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}")

    def _why_missing(self, column: str, source: str | None, cells: Cells) -> str:
        others = [name for name in cells if _ALIASES.get(name) == column]
        if others and source not in cells:
            return f"This row has {others[0]!r} where others have {source!r}. Use one name in all."
        found = self._listed(self._names)
        return f"This row has no {column}. Add one, or remove the row. Columns found: {found}."

    def _listed(self, names: Iterable[str]) -> str:
        return abridge((repr(name[:40]) for name in names), 8)

    def _sources(self, taken: tuple[str, ...]) -> dict[str, str]:
        """The file's name for each column. A column's own name wins over another word for it."""
        named = [*_ALIASES.items(), *zip(COLUMNS, COLUMNS, strict=True)]
        return {column: name for name, column in named if column in taken and name in self._names}

    def _lines(self) -> Iterator[str]:
        self._copy.seek(0)
        is_utf16 = self._copy.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        self._copy.seek(0)
        encoding = "utf-16" if is_utf16 else "utf-8"
        # Bytes that do not decode become a character that is refused, with its line.
        text = io.TextIOWrapper(self._copy, encoding, errors="optpipe-nul")
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 2), ""), start=1):
                if len(line.rstrip("\n")) > MAX_LINE:
                    raise self._error(number, f"The limit is {MAX_LINE:,} characters a line.")
                if _NOT_TEXT.search(line):
                    raise self._error(
                        number, "This is not UTF-8 text. Save it as UTF-8 text, CSV or JSON Lines."
                    )
                yield line.lstrip("\ufeff")  # Joined files have a byte-order mark each.
        finally:
            if not self._copy.closed:
                text.detach()

    def _records(self) -> Iterator[tuple[int, Cells]]:
        suffix = self.path.suffix.lower()
        head = list(islice(self._lines(), HEADER_LINES))
        first = next((line.strip() for line in head if line.strip()), "")
        if first == "[" or (suffix == ".json" and first.startswith("[")):
            return self._array_records()
        if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*"[^"]*"\s*:', first):
            return self._json_records()
        is_table = suffix in (".csv", ".tsv")
        for place, line in enumerate(head):
            following = next(filter(str.strip, head[place + 1 :]), "")
            if is_table and _count_columns(line) < 2 <= _count_columns(following):
                continue  # A title, such as "Prompts".
            has_title = any(map(str.strip, head[:place]))
            # Below the first line, "a poster,text" is more likely a row than a header.
            if header := _header(line, strict=not is_table, aliases=not has_title):
                self._title_lines = place if has_title else 0
                return self._table_records(place + 1, *header)
            if line.strip() and not is_table:
                if "prompt" in map(_name, re.split("[,;|]", line)):
                    self._doubt = (
                        f"line {place + 1}: This is read as a row. If it is a header, rename the "
                        "file to .csv."
                    )
                break
        if is_table and first:
            raise self._error(
                1,
                f"There is no header. Add a line that names the columns ({', '.join(COLUMNS)}), "
                "or rename the file to .txt if each line is one prompt or label.",
            )
        numbered = enumerate(self._lines(), start=1)
        return ((number, {_BARE: line}) for number, line in numbered if line.strip())

    def _json_records(self) -> Iterator[tuple[int, Cells]]:
        advice = 'Write one object on each line, such as {"prompt": "a fox", "seed": 1}.'
        for number, line in enumerate(self._lines(), start=1):
            if not line.strip():
                continue
            with self.at(number):
                try:
                    data = json.loads(line, object_pairs_hook=tuple)
                except (ValueError, RecursionError) as error:
                    reason = getattr(error, "msg", "it is too deep or too long")
                    raise InputError(f"This is not JSON: {reason}. {advice}") from None
                cells = _json_cells(data, advice)
            yield number, cells

    def _array_records(self) -> Iterator[tuple[int, Cells]]:
        advice = 'Write one array of objects, such as [{"prompt": "a fox", "seed": 1}].'
        whole = io.StringIO()
        for number, line in enumerate(self._lines(), start=1):
            whole.write(line)
            if whole.tell() > MAX_ARRAY:
                raise self._error(
                    number,
                    f"The limit is {MAX_ARRAY:,} characters for a JSON array. Convert it to JSON "
                    "Lines, as `jq -c '.[]'` does.",
                )
        text, decoder = whole.getvalue(), json.JSONDecoder(object_pairs_hook=tuple)
        try:
            items = decoder.decode(text)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too deep or too long")
            place = getattr(error, "lineno", 1)
            raise self._error(place, f"This is not JSON: {reason}. {advice}") from None
        # The parser keeps no places, so step over each item again to find its line.
        number, start, end = 1, 0, text.index("[") + 1
        for item in items:
            while text[end] in ", \t\n":
                end += 1
            number += text.count("\n", start, end)
            start, end = end, decoder.raw_decode(text, end)[1]
            with self.at(number):
                cells = _json_cells(item, advice)
            yield number, cells

    def _table_records(
        self, header_line: int, delimiter: str, header: list[str]
    ) -> Iterator[tuple[int, Cells]]:
        with self.at(header_line):
            names = _names(header)
        width = max(place for place, name in enumerate(names, start=1) if name)
        lines = islice(self._lines(), header_line, None)
        line = header_line + 1
        try:
            for first in lines:
                cells, length = _table_row(first, lines, delimiter)
                if length > 1 and delimiter in _SELDOM_QUOTED:
                    self._check_span(line, line + length - 1, cells, delimiter)
                if any(map(str.strip, cells[width:])):
                    raise self._error(
                        line,
                        f"This row has more cells than the header's {width}. "
                        f"Put double quotes round a text that holds {delimiter!r}.",
                    )
                # Joined files repeat their header, and a pasted table may end in a fence.
                if any(map(str.strip, cells)) and cells not in (header, ["```"]):
                    padded = [*cells, *[""] * width]
                    yield line, {k: v for k, v in zip(names, padded, strict=False) if k}
                line += length
        except csv.Error as error:
            raise self._error(
                line,
                f"This row cannot be read ({first_line(error).replace(chr(0), ',')}). Close each "
                'quoted text at the end of its cell, and write a quote inside it as "".',
            ) from None

    def _check_span(self, first: int, last: int, cells: list[str], delimiter: str) -> None:
        """Two stray quotes would join the rows between them."""
        span = f"A quote opens here and closes on line {last}"
        fix = 'If the quotes are part of the texts, double them and quote each cell: """a fox".'
        if any(delimiter in cell and "\n" in cell for cell in cells):
            raise self._error(
                first, f"{span}, round tabs and line breaks. {fix} Or use JSON Lines."
            )
        self._doubt = self._doubt or f"line {first}: {span}, so those lines are one row. {fix}"


codecs.register_error("optpipe-nul", lambda error: ("\0", getattr(error, "end", 0)))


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


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _table_row(first: str, rest: Iterator[str], delimiter: str) -> tuple[list[str], int]:
    """The cells of the row that starts with the line `first`, and how many lines it takes."""
    reader = _reader(chain([first], rest), delimiter)
    try:
        return next(reader), reader.line_num
    except csv.Error as error:
        if delimiter in _SELDOM_QUOTED and reader.line_num == 1 and "expected after" in str(error):
            return first.rstrip("\n").split(delimiter), 1  # As in: "Hello" she said
        raise


def _json_cells(data: Any, advice: str) -> Cells:
    if isinstance(data, list) or data is None:
        raise InputError(f"This is not an object. {advice}")
    pairs = data if isinstance(data, tuple) else [(_BARE, data)]
    return dict(zip(_names(k for k, _ in pairs), (v for _, v in pairs), strict=True))


def _name(written: str) -> str:
    name = re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=Prompt)", "_", written.strip())).lower()
    return name[:-1] if name[:-1] in COLUMNS and name.endswith("s") else name


def _names(written: Iterable[str]) -> list[str]:
    names = [_name(name) for name in written]
    if twice := [name for name in (*COLUMNS, *_ALIASES) if names.count(name) > 1]:
        raise InputError(f"There are two columns named {twice[0]}. Remove one.")
    return names


def _header(line: str, strict: bool, aliases: bool = False) -> tuple[str, list[str]] | None:
    """The delimiter and the cells, if the line is a header.

    `strict` is for a file of lines, whose first prompt may well be "a poster, text, label".
    """
    for delimiter in ("\t", ";", ",", "|"):
        try:
            cells: list[str] = next(_reader([line], delimiter), [])
        except csv.Error:
            continue
        names = {_name(cell) for cell in cells} - {""}
        if strict and delimiter != "\t":
            known = names & set(COLUMNS)
            is_terse = len(line.split()) == 1  # As in: id,prompt,seed
            is_header = bool(known) and (known == names or (len(known) > 1 and is_terse))
        else:
            is_header = not names.isdisjoint(
                (*COLUMNS, *_ALIASES) if aliases and not strict else COLUMNS
            )
        if is_header:  # With one column, a comma is part of the text.
            return delimiter if len(cells) > 1 else _NO_DELIMITER, cells
    return None


def _count_columns(line: str) -> int:
    """Of a line that is surely a header; 0 for any other."""
    header = _header(line, strict=True)
    return sum(bool(cell.strip()) for cell in header[1]) if header else 0


def _text(cells: Cells, name: str) -> str:
    value = cells.get(name)
    if isinstance(value, bool | list | tuple):
        raise InputError(f"The {name or 'row'} must be one text or number.")
    text = "" if value is None else str(value).strip()
    if _NOT_TEXT.search(text):
        raise InputError(f"The {name or 'row'} holds an escape that is no character. Remove it.")
    return text


def _seed(text: str) -> int:
    """Spreadsheets and pandas write 7 as 7.0. What they write as 1.2E+15 has lost digits."""
    found = re.fullmatch(r"\+?([0-9]{1,19})(?:[.,]0{1,2})?", text)
    if not found or int(found[1]) >= 2**63:
        raise InputError(
            f"The seed cannot be {text[:40]!r}. Write a whole number from 0 to 2^63 - 1 in plain "
            "digits, or leave it empty."
        )
    return int(found[1])
