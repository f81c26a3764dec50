"""What `run` and `diff` print about images. text_view has the same functions."""

from typing import Any

from optpipe import figures
from optpipe.cli import terminal
from optpipe.profile import Tolerance
from optpipe.runs.arguments import spell_arguments
from optpipe.runs.diff import Diff
from optpipe.runs.inputs import Inputs
from optpipe.runs.metrics import Distance
from optpipe.runs.record import Record

MEASURES = ["PSNR", "SSIM", "largest error", "latent error"]


def request(inputs: Inputs) -> str:
    guidance = "" if inputs.guidance is None else f", guidance {inputs.guidance:g}"
    parts = [f"{terminal.count(inputs.steps, 'step')}, seed {inputs.seed}{guidance}"]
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
    return [
        figures.decibels(distance.psnr),
        f"{distance.ssim:.5f}".replace("nan", "NaN"),
        figures.error(distance.max_error),
        figures.error(distance.latent_error),
    ]


def tolerance_cells(limits: Tolerance) -> list[str]:
    return [f">= {limits.min_psnr:g} dB", "", "", f"<= {limits.max_relative_error:g}"]


def show_difference(diff: Diff) -> None:
    if diff.picture:
        terminal.say(f"Picture: {terminal.short_path(diff.picture)}")
