"""Reading the examples out of the manual's pages."""

import re
from typing import NamedTuple

from tests.support import ROOT

_BLOCK = re.compile(r"(?ms)^(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)^```")


class Example(NamedTuple):
    note: str
    """The comment above it, such as `not run: it needs a GPU` or `file: mine.yaml`."""
    language: str
    text: str


def examples_in(text):
    return [Example(*found) for found in _BLOCK.findall(text)]


def examples_under(page, heading):
    """By language."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    section = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return {example.language: example.text for example in examples_in(section)}
