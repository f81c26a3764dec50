"""The package's public names, from their signatures and docstrings."""

import inspect
from collections.abc import Iterator
from typing import Any

import optpipe
from optpipe.comparison.result import Comparison
from optpipe.rules.report import Report, RuleReport
from optpipe.runtime.monitor import Stats

from .markdown import code, doc, field_docs, table

RESULTS = (optpipe.Applied, Report, RuleReport, Stats, Comparison)


def page() -> Iterator[str]:
    yield "# Python"
    public = dict.fromkeys([optpipe.optimize, *(getattr(optpipe, n) for n in optpipe.__all__)])
    for function in filter(inspect.isfunction, public):
        yield f"## `optpipe.{function.__name__}`"
        yield from (code(_call(function)), doc(function))
    for kind in dict.fromkeys([*RESULTS, *filter(inspect.isclass, public)]):
        yield from (f"## `{kind.__name__}`", doc(kind))
        documented = ([code(name), text] for name, text in _members(kind) if text)
        yield table(["Member", "Meaning"], documented)


def _call(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{function.__name__}{inspect.Signature(bare)}"


def _members(kind: type) -> Iterator[tuple[str, str]]:
    yield from field_docs(kind).items()
    for name, member in vars(kind).items():
        if isinstance(member, property):
            yield name, doc(member)
        elif inspect.isfunction(member) and not name.startswith("_"):
            yield _call(member), doc(member)
