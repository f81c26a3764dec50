"""What a run's gate found, and its latest diff."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec

from optpipe.errors import first_line
from optpipe.paths import shareable
from optpipe.report.markup import Markup, aside, table, tag, warnings
from optpipe.runs import diff, gate
from optpipe.runs.diff import Diff
from optpipe.runs.folder import DIFF_FILE, GATE_FILE
from optpipe.runs.gate import Gate
from optpipe.runs.media.metrics import MAX_STEP_ERROR
from optpipe.runs.record import DAMAGE, read_json
from optpipe.tune.tables import Table


@dataclass(frozen=True)
class _Nudges:
    psnr: float | None


@dataclass(frozen=True)
class _Worst:
    """A figure is None where it is not finite, or is for the other kind of run."""

    psnr: float | None = None
    frame: int | None = None
    latent_error: float | None = None
    nudges: _Nudges | None = None
    steps: dict[str, float | None] | None = None
    kl: float | None = None
    top1: float | None = None


def verdict(folder: Path) -> list[Markup]:
    parts = []
    for name, show, fix in (
        (GATE_FILE, _gate, "Make the run again."),
        (DIFF_FILE, _diff, "Run `optpipe diff` again."),
    ):
        try:
            parts += show(folder / name) if (folder / name).is_file() else []
        except (OSError, *DAMAGE) as error:
            parts += warnings([f"Cannot read {name}: {first_line(error)}. {fix}"])
    return parts


def _outcome(saved: Diff | Gate, success: str) -> Markup:
    if saved.passed:
        return tag("p", f"Passed: {success}.")
    return warnings([f"Failed: {'; '.join(saved.failures)}."])[0]


def _gate(path: Path) -> list[Markup]:
    data = read_json(path, gate.FORMAT_VERSION) | {"diff": None}  # That has a file of its own.
    saved, met = msgspec.convert(data, Gate), []
    if saved.min_speedup is not None:
        met.append(f"{saved.speedup:.2f}x as fast as stock, where {saved.min_speedup:g}x is asked")
    met += ["two different requests agree with stock"] if saved.second else []
    met += ["no call fell back"] if saved.strict else []
    return [tag("h3", "Gate"), _outcome(saved, "; ".join(met)), *map(aside, saved.notes)]


def _diff(path: Path) -> list[Markup]:
    saved = _read_diff(path)
    how = "are identical" if saved.identical else "agree within the tolerance"
    return [
        tag("h3", f"Diff against {shareable(saved.baseline or 'stock')}"),
        _outcome(saved, f"the outputs {how}"),
        table(Table(["measure", "worst row", "tolerance"], _measures(saved))),
        *map(aside, saved.notes),
    ]


def baseline_texts(folder: Path) -> dict[int, str]:
    """By row number. Of many rows, only the worst are there."""
    try:
        saved = _read_diff(folder / DIFF_FILE)
    except (OSError, *DAMAGE):  # The verdict says so.
        return {}
    numbers = saved.many.numbers if saved.many else count()
    return dict(zip(numbers, saved.baseline_texts or (), strict=False))


def _read_diff(path: Path) -> Diff:
    data = read_json(path, diff.VIDEO_VERSION)
    return msgspec.convert(data, Diff, dec_hook=lambda _, text: Path(text))


def _measures(saved: Diff) -> list[list[str]]:
    def row(name: str, value: float | None, form: str, side: str, limit: float | None) -> list[str]:
        unknown = "identical" if saved.identical else "-"
        bound = "-" if limit is None else f"{side} {form.format(limit)}"
        return [name, unknown if value is None else form.format(value), bound]

    worst, limits = msgspec.convert(saved.worst, _Worst), saved.tolerance
    if saved.kind == "text":
        return [
            row("KL", worst.kl, "{:.3g}", "at most", limits.max_kl),
            row("top-1", worst.top1, "{:.2%}", "at least", limits.min_top1),
        ]
    frame = "" if worst.frame is None else f" of the worst frame, {worst.frame}"
    rows = [
        row(f"PSNR{frame}", worst.psnr, "{:.1f} dB", "at least", limits.min_psnr),
        row("latent error", worst.latent_error, "{:.3g}", "at most", limits.max_relative_error),
    ]
    if worst.nudges:
        rows.append(row("PSNR of stock, nudged", worst.nudges.psnr, "{:.1f} dB", "", None))
    for part in ("denoiser", "scheduler", "VAE") if worst.steps else ():
        error = (worst.steps or {}).get(part.lower())
        rows.append(row(f"{part}'s error", error, "{:.2f} nudges", "at most", MAX_STEP_ERROR))
    return rows
