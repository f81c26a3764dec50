"""Docstrings and tables, as Markdown."""

import ast
import inspect
from collections.abc import Iterable
from itertools import pairwise
from typing import Any


def doc(subject: Any) -> str:
    return inspect.getdoc(subject) or ""


def field_docs(kind: type) -> dict[str, str]:
    """A class's public fields, each with the string below it, which Python does not keep."""
    body = ast.parse(inspect.getsource(kind)).body[0].body  # type: ignore[attr-defined]
    return {
        name: ast.literal_eval(below.value) if isinstance(below, ast.Expr) else ""
        for field, below in pairwise([*body, None])
        if isinstance(field, ast.AnnAssign) and (name := ast.unparse(field.target))[0] != "_"
    }


def code(*names: object) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Empty if there are no rows."""
    lines = [_line(row) for row in rows]
    return "\n".join([_line(header), "|" + "---|" * len(header), *lines]) if lines else ""


def _line(cells: list[str]) -> str:
    flat = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(flat)} |"
