"""What `optpipe diff` prints."""

import sys

from optpipe.cli import figures, terminal
from optpipe.runs.diff import Diff, Reference
from optpipe.runs.metrics import Distance
from optpipe.runs.record import to_json

_MEASURES = ["PSNR", "SSIM", "largest error", "latent error"]


def _cells(distance: Distance) -> list[str]:
    return [
        figures.decibels(distance.psnr),
        f"{distance.ssim:.5f}".replace("nan", "NaN"),
        figures.error(distance.max_error),
        figures.error(distance.latent_error),
    ]


def show_diff(diff: Diff, as_json: bool) -> None:
    if as_json:
        sys.stdout.write(to_json(diff))
        return
    baseline = terminal.short_path(diff.baseline) if diff.baseline else "its stock baseline"
    terminal.say(f"\n{terminal.short_path(diff.optimized)} against {baseline}\n", "bold")
    rows = [
        [f"{index} {' '.join(caption.split())[:30]}", *_cells(row)]
        for index, (caption, row) in enumerate(zip(diff.captions, diff.rows, strict=True))
    ]
    if len(rows) > 1:
        rows.append(["worst", *_cells(diff.worst)])
    limits = diff.tolerance
    rows.append(
        ["tolerance", f">= {limits.min_psnr:g} dB", "", "", f"<= {limits.max_relative_error:g}"]
    )
    terminal.table(["row", *_MEASURES], rows)
    terminal.say()
    if diff.reference:
        _show_reference(diff.reference)
    for note in diff.notes:
        terminal.warn(note)
    if diff.picture:
        terminal.say(f"Picture: {terminal.short_path(diff.picture)}")
    if diff.passed:
        verdict = "are identical" if diff.identical else "agree within the tolerance"
        terminal.say(f"The outputs {verdict}.", "bold green")
    else:
        terminal.say(f"The outputs differ: {'; '.join(diff.failures)}.", "bold red")


def _show_reference(reference: Reference) -> None:
    terminal.table(
        ["from float32", *_MEASURES],
        [["baseline", *_cells(reference.baseline)], ["optimized", *_cells(reference.optimized)]],
    )
    if reference.ratio is None:
        terminal.say("\nThere is no ratio, since the baseline's distance is zero or NaN.\n")
    else:
        terminal.say(
            f"\nOptimized is {reference.ratio:.2f}x as far from float32 as the baseline.\n"
        )
