"""Telling an inputs file's format, and parsing it: lines of text, CSV or JSON."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from optpipe.encoding import WINDOWS, encoding_of
from optpipe.errors import InputError, first_line
from optpipe.runs.batch.cells import (
    ALIASES,
    BARE,
    COLUMNS,
    NOT_TEXT,
    Cells,
    column_name,
    column_names,
    is_totals_row,
)

MAX_LINE = 1_000_000
MAX_ARRAY = 20_000_000
"""Characters of a JSON array, which is read whole."""
HEADER_LINES = 20
"""A header may follow a title, within so many lines."""
_NOT_ASCII = re.compile(r"[A-Za-z]{0,20}[^\0-\x7f]\w*")
_JSON = json.JSONDecoder(object_pairs_hook=tuple)  # A dict would hide a repeated key.
_NO_DELIMITER = "\0"
_SELDOM_QUOTED = ("\t", _NO_DELIMITER)
"""Files of these delimiters are often written with no quoting at all."""

codecs.register_error("optpipe-nul", lambda error: ("\0", getattr(error, "end", 0)))


class Parser:
    def __init__(self, path: Path, copy: IO[bytes]) -> None:
        self.path = path
        self._copy = copy
        copy.seek(0)
        self._encoding = encoding_of(copy.read())
        self._title_lines = 0
        self._doubt = ""
        """The first place that may have been meant otherwise than it is read."""

    def notes(self) -> Iterator[str]:
        """About what `records` has read."""
        if self._encoding == WINDOWS:  # Its neighbours, such as Windows-1250, look much alike.
            sample = next(word for line in self._lines() for word in _NOT_ASCII.findall(line))
            yield (
                f"{self.path} is read as Windows-1252. If {sample[:40]!r} is not what you wrote, "
                "save the file as UTF-8."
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

    def _lines(self) -> Iterator[str]:
        self._copy.seek(0)
        # Bytes that do not decode become a character that is refused, with its line.
        text = io.TextIOWrapper(self._copy, self._encoding, errors="optpipe-nul")
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 2), ""), start=1):
                if len(line.rstrip("\n")) > MAX_LINE:
                    raise self._error(number, f"The limit is {MAX_LINE:,} characters a line.")
                if NOT_TEXT.search(line):
                    raise self._error(
                        number, "This is not UTF-8 text. Save it as UTF-8 text, CSV or JSON Lines."
                    )
                yield line.lstrip("\ufeff")  # Joined files have a byte-order mark each.
        finally:
            if not self._copy.closed:
                text.detach()

    def records(self) -> Iterator[tuple[int, Cells]]:
        """Each row's cells, after the line on which it starts."""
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
                if doubt := _other_reading(line):
                    self._doubt = f"line {place + 1}: This is read as a row. {doubt}"
                break
        if is_table and first:
            raise self._error(
                1,
                f"There is no header. Add a line that names the columns ({', '.join(COLUMNS)}), "
                "or rename the file to .txt if each line is one prompt or label.",
            )
        numbered = enumerate(self._lines(), start=1)
        return ((number, {BARE: line.strip()}) for number, line in numbered if line.strip())

    def _json_records(self) -> Iterator[tuple[int, Cells]]:
        advice = 'Write one object on each line, such as {"prompt": "a fox", "seed": 1}.'
        for number, line in enumerate(self._lines(), start=1):
            if line.strip():
                yield self._json_record(number, self._decode(line, advice, number), advice)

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
        text = whole.getvalue()
        items = self._decode(text, advice)
        # The parser keeps no places, so step over each item again to find its line.
        number, start, end = 1, 0, text.index("[") + 1
        for item in items:
            while text[end] in ", \t\n":
                end += 1
            number += text.count("\n", start, end)
            start, end = end, _JSON.raw_decode(text, end)[1]
            yield self._json_record(number, item, advice)

    def _decode(self, text: str, advice: str, line: int | None = None) -> Any:
        """`text` is that line, or else the whole file."""
        try:
            return _JSON.decode(text)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too deep or too long")
            place = line or getattr(error, "lineno", 1)
            raise self._error(place, f"This is not JSON: {reason}. {advice}") from None

    def _json_record(self, line: int, data: Any, advice: str) -> tuple[int, Cells]:
        if isinstance(data, list) or data is None:
            raise self._error(line, f"This is not an object. {advice}")
        pairs = data if isinstance(data, tuple) else [(BARE, data)]
        with self.at(line):
            names = column_names(name for name, _ in pairs)
        return line, dict(zip(names, (value for _, value in pairs), strict=True))

    def _table_records(
        self, header_line: int, delimiter: str, header: list[str]
    ) -> Iterator[tuple[int, Cells]]:
        with self.at(header_line):
            names = column_names(header)
        width = max(place for place, name in enumerate(names, start=1) if name)
        lines = islice(self._lines(), header_line, None)
        line = header_line + 1
        try:
            for first in lines:
                cells, length = _table_row(first, lines, delimiter)
                if length > 1 and delimiter in _SELDOM_QUOTED:
                    self._check_span(line, line + length - 1, cells, delimiter)
                # Joined files repeat their header, and a pasted table may end in a fence.
                if any(map(str.strip, cells)) and cells not in (header, ["```"]):
                    cells = [cell.strip() for cell in cells]
                    with self.at(line):
                        _check_row(cells, width, delimiter)
                    yield line, {k: v for k, v in zip(names, cells, strict=False) if k}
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


def _check_row(cells: list[str], width: int, delimiter: str) -> None:
    if is_totals_row(cells):
        raise InputError(
            f"{next(filter(None, cells))[:40]!r} looks like a totals row. Remove it, or use "
            "JSON Lines if it is an input."
        )
    if any(cells[width:]):
        raise InputError(
            f"This row has more cells than the header's {width}. "
            f"Put double quotes round a text that holds {delimiter!r}."
        )
    if len(cells) < width:
        raise InputError(
            f"This row has only {len(cells)} of the header's {width} cells. Add a {delimiter!r} "
            "for each empty cell, or remove the line if it is no input."
        )


def _header(line: str, strict: bool, aliases: bool = False) -> tuple[str, list[str]] | None:
    """The delimiter and the cells, if the line is a header.

    `strict` is for a file of lines, whose first prompt may well be "a poster, text, label".
    """
    for delimiter in ("\t", ";", ",", "|"):
        try:
            cells: list[str] = next(_reader([line], delimiter), [])
        except csv.Error:
            continue
        names = {column_name(cell) for cell in cells} - {""}
        if strict and delimiter != "\t":
            known = names & set(COLUMNS)
            is_terse = len(line.split()) == 1  # As in: id,prompt,seed
            is_header = bool(known) and (known == names or (len(known) > 1 and is_terse))
        else:
            is_header = not names.isdisjoint(
                (*COLUMNS, *ALIASES) if aliases and not strict else COLUMNS
            )
        if is_header:  # With one column, a comma is part of the text.
            return delimiter if len(cells) > 1 else _NO_DELIMITER, cells
    return None


def _other_reading(line: str) -> str | None:
    """What else the first line of a file of lines may be meant as."""
    cells = re.split("[,;|\t]", line.strip())
    names = set(map(column_name, cells))
    is_terse = len(cells) > 1 and " " not in line.strip()
    if "prompt" in names or (is_terse and not names.isdisjoint((*COLUMNS, *ALIASES))):
        return "If it is a header, rename the file to .csv."
    if re.match(r'\s*\[\s*["{]', line):
        return "If it is a JSON array, rename the file to .json."
    return None


def _count_columns(line: str) -> int:
    """Of a line that is surely a header; 0 for any other."""
    header = _header(line, strict=True)
    return sum(bool(cell.strip()) for cell in header[1]) if header else 0
