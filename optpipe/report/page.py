"""The whole page."""

import base64
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from optpipe.atomic import check_creatable, write_atomically
from optpipe.errors import InputError, first_line
from optpipe.report.findings import explanation_section, search_section
from optpipe.report.markup import Markup, tag
from optpipe.report.runs import run_section
from optpipe.runs.diff import check_same_inputs
from optpipe.runs.folder import open_run
from optpipe.runs.record import Run
from optpipe.tune import records
from optpipe.tune.records import Explanation, Search

MAX_FOLDERS = 32
_OPENING = '<!doctype html>\n<html lang="en"><meta name="generator" content="optpipe report">'
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_SCRIPT = Markup(
    'addEventListener("input", ({target}) => '
    'target.parentNode.style.setProperty("--split", target.value + "%"));'
)


def write_report(folders: Sequence[Path], baseline: Path | None, out: Path) -> None:
    if len(folders) > MAX_FOLDERS:
        raise InputError(f"A report holds at most {MAX_FOLDERS} folders, not {len(folders)}.")
    _check_out(out)
    other = open_run(baseline) if baseline else None
    sections = [_section(folder, other) for folder in folders]
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"{_POLICY}; script-src 'sha256-{digest}'"
    parts = [
        _OPENING,
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "optpipe report"),
        tag("style", Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))),
        tag("body", tag("h1", "optpipe report"), *sections, tag("script", _SCRIPT)),
        "</html>\n",
    ]
    write_atomically(out, "\n".join(parts).encode())


def _check_out(out: Path) -> None:
    """It may replace only an earlier report."""
    check_creatable(out)
    if not os.path.lexists(out):
        return
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(_OPENING)) == _OPENING.encode():
                return
    raise InputError(f"{out} exists and is not a report. Choose another --out.")


def _section(folder: Path, baseline: Run | None) -> Markup:
    folder = folder.parent if folder.name in records.FILES.values() else folder
    try:
        return tag("section", *_contents(folder, baseline))
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ArithmeticError, ValueError) as error:
        # Parts of the records are free-form, and so are not checked as they are read.
        raise InputError(f"{folder} is damaged: {first_line(error)}. Make it again.") from None


def _contents(folder: Path, baseline: Run | None) -> Iterator[Markup]:
    if os.path.isfile(folder / records.FILES[Explanation]):  # noqa: PTH113
        return explanation_section(records.read(Explanation, folder, "Run explain again."))
    if os.path.isfile(folder / records.FILES[Search]):  # noqa: PTH113
        return search_section(records.read(Search, folder, "Tune again, with --fresh."))
    run = open_run(folder)
    if baseline is None or baseline.folder.samefile(run.folder):
        return run_section(run, None)
    check_same_inputs(baseline, run)
    return run_section(run, baseline)
