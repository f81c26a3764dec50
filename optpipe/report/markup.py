"""Building HTML. Every string is escaped, unless `tag` made it."""

import html
import re
from collections.abc import Iterable

from optpipe.paths import without_folders
from optpipe.tune.tables import Table

_VOID = ("img", "input", "meta")


class Markup(str):
    pass


def escape(text: object) -> str:
    if isinstance(text, Markup):
        return text
    shown = (c if c.isprintable() or c in "\n\t\u200c\u200d" else ascii(c)[1:-1] for c in str(text))
    return html.escape("".join(shown))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` is written class, and `aria_label` aria-label. None is left out."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    content = "".join(escape(child) for child in children if child is not None)
    return Markup(f"<{name}{spelt}>" + ("" if name in _VOID else f"{content}</{name}>"))


def prose(text: str) -> Markup:
    """A message that was worded for a terminal: what it puts in backticks is code."""
    parts = enumerate(re.split(r"`([^`]+)`", without_folders(text)))
    return Markup("".join(tag("code", part) if i % 2 else escape(part) for i, part in parts))


def table(content: Table) -> Markup:
    head = tag("tr", *(tag("th", header) for header in content.headers))
    rows = (tag("tr", *(tag("td", prose(cell)) for cell in row)) for row in content.rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *rows)), class_="scroll")


def aside(text: str) -> Markup:
    return tag("p", prose(text), class_="aside")


def warnings(texts: Iterable[str]) -> list[Markup]:
    return [tag("p", prose(text), class_="warning") for text in dict.fromkeys(texts)]
