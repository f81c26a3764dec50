"""What `run` and `diff` print about images and videos. text_view has the same functions."""

from typing import Any

import numpy as np

from optpipe import figures
from optpipe.cli import terminal
from optpipe.profile import Tolerance
from optpipe.runs.arguments import spell_arguments
from optpipe.runs.diff import Diff
from optpipe.runs.media.inputs import Inputs
from optpipe.runs.media.metrics import MAX_STEP_ERROR, Distance
from optpipe.runs.record import Record

MEASURES = ["PSNR", "SSIM", "largest error", "latent error"]


def request(inputs: Inputs) -> str:
    guidance = "" if inputs.guidance is None else f", guidance {inputs.guidance:g}"
    parts = [terminal.count(inputs.steps, "step")] if inputs.steps else []
    parts += [f"seed {inputs.seed}{guidance}"]
    parts += [terminal.count(inputs.frames, "frame")] if inputs.frames else []
    parts += [f"{inputs.fps} fps"] if inputs.fps else []
    parts += [
        text if len(text) <= 80 else f"{text[:77]}..."
        for text in spell_arguments(inputs.arguments or {})
    ]
    return ", ".join(parts)


def show_outputs(record: Record) -> None:
    """Pictures are only saved."""


def benchmark_cells(side: dict[str, Any]) -> dict[str, str]:
    return {
        "PSNR": figures.decibels(side["psnr"]),
        "latent error": figures.error(side["latent_error"]),
    }


def cells(distance: Distance) -> list[str]:
    frame = "" if distance.frame is None else f" in frame {distance.frame}"
    return [
        figures.decibels(distance.psnr) + frame,
        f"{distance.ssim:.5f}".replace("nan", "NaN"),
        figures.error(distance.max_error),
        figures.error(distance.latent_error),
    ]


def tolerance_cells(limits: Tolerance) -> list[str]:
    return [f">= {limits.min_psnr:g} dB", "", "", f"<= {limits.max_relative_error:g}"]


def show_difference(diff: Diff) -> None:
    if diff.worst.nudges:
        _show_rounding(diff)
    if diff.worst.frame is not None:
        row = diff.row_name(int(np.argmin([row.psnr for row in diff.rows])))
        terminal.say(f"The worst frame is {diff.worst.frame} of row {row}, counted from 0.")
    if diff.picture:
        terminal.say(f"Picture: {terminal.short_path(diff.picture)}")


def _show_rounding(diff: Diff) -> None:
    by_step = diff.worst.steps is not None
    rows = []
    for index, row in enumerate(diff.rows):
        nudged = figures.decibels(row.nudges.psnr) if row.nudges else "-"
        errors = (row.steps.denoiser, row.steps.scheduler, row.steps.vae) if row.steps else ()
        cells = [figures.decibels(row.psnr), nudged, *(f"{error:.2f}" for error in errors)]
        rows.append([diff.row_name(index), *cells])
    parts = ["denoiser", "scheduler", "VAE"] if by_step else []
    if by_step:
        rows.append(["tolerance", "", "", *[f"<= {MAX_STEP_ERROR}"] * len(parts)])
    terminal.table(["row", "PSNR", "stock, nudged", *parts], rows)
    if by_step:
        terminal.say(
            "Each part is given the same inputs as stock's at every step. Its largest error is in "
            "units of what a rounding-sized nudge does to stock.",
            "dim",
        )
    terminal.say()
