"""The names of an inputs file's columns, and the values in its cells."""

import re
from collections.abc import Iterable
from typing import Any

from optpipe.errors import InputError

COLUMNS = ("prompt", "label", "seed", "negative_prompt")
ALIASES = {"text": "prompt", "caption": "prompt", "class": "label", "negative": "negative_prompt"}
BARE = ""
"""The column of a line that names none."""
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SUM = r"(grand |sub-?)?totals?|sum|totale|total général|summe|gesamt|(gesamt)?ergebnis"
_UNIT = r"(row|prompt|label|image|item)s?|count|(?<=\d) ?(?-i:[A-Z]{3})"
"""What is counted, or a currency's code."""
_TOTAL = re.compile(rf"({_SUM})([\W\d]|{_UNIT})*", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,19})(?:[.,]0{0,2})?")
"""Spreadsheets and pandas write 7 as 7.0. But 7,000 may be thousands, and 7E+15 has lost digits."""

Cells = dict[str, Any]


def column_name(written: str) -> str:
    name = re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=Prompt)", "_", written.strip())).lower()
    return name[:-1] if name[:-1] in COLUMNS and name.endswith("s") else name


def column_names(written: Iterable[str]) -> list[str]:
    names = [column_name(name) for name in written]
    if twice := [name for name in (*COLUMNS, *ALIASES) if names.count(name) > 1]:
        raise InputError(f"There are two columns named {twice[0]}. Remove one.")
    return names


def is_totals_row(cells: list[str]) -> bool:
    """A spreadsheet's word for a total, and then only figures and their units."""
    return bool(_TOTAL.fullmatch(" ".join(cells).strip()))


def text_in(cells: Cells, name: str) -> str:
    """As written, since a language model continues a prompt's last space. Blank text is empty."""
    value = cells.get(name)
    if isinstance(value, bool | list | tuple):
        raise InputError(f"The {name or 'row'} must be one text or number.")
    text = "" if value is None else str(value)
    if NOT_TEXT.search(text):
        raise InputError(f"The {name or 'row'} holds an escape that is no character. Remove it.")
    return "" if text.isspace() else text


def parse_label(text: str) -> str:
    """A class's name, or its number in plain digits."""
    text = text.strip()
    if found := _WHOLE_NUMBER.fullmatch(text):
        return found[1]
    if re.fullmatch(r"[0-9]+[.,][0-9]+", text):
        raise InputError(
            f"The label cannot be {text[:40]!r}. Write a whole number in plain digits."
        )
    return text


def parse_seed(text: str) -> int:
    found = _WHOLE_NUMBER.fullmatch(text.strip())
    if not found or int(found[1]) >= 2**63:
        raise InputError(
            f"The seed cannot be {text[:40]!r}. Write a whole number from 0 to 2^63 - 1 in plain "
            "digits, or leave it empty."
        )
    return int(found[1])
