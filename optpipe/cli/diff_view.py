"""What `optpipe diff` prints."""

from types import ModuleType
from typing import Any

from optpipe import figures
from optpipe.cli import image_view, terminal, text_view
from optpipe.runs.diff import Diff
from optpipe.runs.kind import Reference

VIEWS: dict[str, ModuleType] = {"images": image_view, "video": image_view, "text": text_view}
"""The module that words each kind of run."""


def show_diff(diff: Diff) -> None:
    view = VIEWS[diff.kind]
    baseline = terminal.short_path(diff.baseline) if diff.baseline else "its stock baseline"
    terminal.say(f"\n{terminal.short_path(diff.optimized)} against {baseline}\n", "bold")
    if diff.many:
        terminal.say(
            f"Outside the tolerance: {diff.many.failed:,} of {diff.many.count:,} rows. "
            f"The worst {len(diff.rows)}:\n"
        )
    rows = [
        [f"{diff.row_name(index)} {' '.join(caption.split())[:30]}", *view.cells(row)]
        for index, (caption, row) in enumerate(zip(diff.captions, diff.rows, strict=True))
    ]
    if len(rows) > 1:
        rows.append(["worst", *view.cells(diff.worst)])
    rows.append(["tolerance", *view.tolerance_cells(diff.tolerance)])
    terminal.table(["row", *view.MEASURES], rows)
    terminal.say()
    if diff.reference:
        _show_reference(diff.reference, view)
    for note in diff.notes:
        terminal.warn(note)
    view.show_difference(diff)
    if diff.many and not diff.identical:
        terminal.say(f"The worst row's batch: {terminal.short_path(diff.many.batches[0])}")
    if diff.passed:
        verdict = "are identical" if diff.identical else "agree within the tolerance"
        terminal.say(f"The outputs {verdict}.", "bold green")
    else:
        terminal.say(f"The outputs differ: {'; '.join(diff.failures)}.", "bold red")


def _show_reference(reference: Reference, view: ModuleType) -> None:
    terminal.table(
        ["from float32", *view.MEASURES],
        [
            ["baseline", *view.cells(reference.baseline)],
            ["optimized", *view.cells(reference.optimized)],
        ],
    )
    if reference.ratio is None:
        terminal.say("\nThere is no ratio, since the baseline's distance is zero or NaN.\n")
    else:
        terminal.say(
            f"\nOptimized is {reference.ratio:.2f}x as far from float32 as the baseline.\n"
        )


def show_blame(blame: Any) -> None:
    if blame.rule is None:
        terminal.say(f"\nNo rule can be blamed: {blame.reason}.", "bold")
        return
    terminal.say(f"\nThe first rule that breaks the tolerance: {blame.rule}", "bold")
    terminal.say(f"  With it, {blame.reason}.")
    if blame.passed:
        terminal.say(f"  Within the tolerance before it: {', '.join(blame.passed)}.")
    departure = blame.departure
    terminal.say(f"The first module seen to depart: {departure.module}", "bold")
    if departure.call:
        error = figures.error(departure.relative_error)
        terminal.say(f"  In its call {departure.call}, by a relative error of {error}.")
    terminal.say(f"  {departure.note}")
