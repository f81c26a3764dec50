"""Comparing a run with another, or with its stock baseline."""

from dataclasses import dataclass
from pathlib import Path

from optpipe.atomic import write_atomically
from optpipe.errors import InputError
from optpipe.profile import Tolerance
from optpipe.runs import Progress, picture
from optpipe.runs.folder import Run, latest_run, open_run
from optpipe.runs.metrics import Distance, compare
from optpipe.runs.record import RANDOM_WEIGHTS, Outputs
from optpipe.runs.request import choice


@dataclass(frozen=True)
class Reference:
    """How far each side is from stock in float32, on its worst row."""

    baseline: Distance
    optimized: Distance
    ratio: float | None
    """Optimized over baseline, of latent errors or else of RMS pixel errors."""


@dataclass(frozen=True)
class Diff:
    baseline: Path | None
    """None for the stock pipeline, run on demand."""
    optimized: Path
    model: str
    random_weights: bool
    passed: bool
    identical: bool
    failures: list[str]
    tolerance: Tolerance
    captions: list[str]
    rows: list[Distance]
    worst: Distance
    reference: Reference | None
    picture: Path | None
    notes: list[str]


def diff_runs(
    folders: list[Path], reference: str | None, out: Path | None, progress: Progress
) -> Diff:
    """Judge the last of up to two folders, or else the latest run."""
    if reference is not None:
        choice("--reference", reference, ("float32",))
    picture_path = picture.checked_path(out) if out else None
    *earlier, run = [open_run(folder) for folder in folders or [latest_run()]]
    other = earlier[0] if earlier else None
    inputs, tolerance = run.record.inputs, run.record.tolerance
    notes = [RANDOM_WEIGHTS] if inputs.model.random_weights else []

    float32 = None
    if other:
        _check_same_inputs(other, run)
        baseline, devices = other.outputs, [other.record.device]
    if not other or reference:
        progress(f"Loading {inputs.model.source}")
        from optpipe.runs.baseline import recompute

        fresh = recompute(run, reference is not None, progress)
        float32 = fresh.float32
        if other:
            devices.append(fresh.device)
        else:
            baseline, devices = fresh.stock, [fresh.device]
    notes += _device_notes(run, other, devices)
    if not run.record.toggles.get("optimize", True):
        notes.append(f"{run.folder} ran stock, since INFERENCE_OPTIMIZE was off.")

    agreement = compare(baseline, run.outputs)
    content = picture.draw(baseline, run.outputs, agreement, inputs)
    picture_path = picture_path or run.folder / picture.FILE_NAME
    try:
        write_atomically(picture_path, content)
    except OSError as error:  # The verdict on a read-only run is still worth having.
        notes.append(f"Cannot write {picture_path}: {error.strerror}. Choose a place with --out.")
        picture_path = None
    failures = agreement.failures(tolerance)
    return Diff(
        baseline=other.folder if other else None,
        optimized=run.folder,
        model=inputs.model.source,
        random_weights=inputs.model.random_weights,
        passed=not failures,
        identical=agreement.identical,
        failures=failures,
        tolerance=tolerance,
        captions=[inputs.caption(row) for row in range(inputs.batch)],
        rows=agreement.rows,
        worst=agreement.worst,
        reference=_reference(float32, baseline, run.outputs) if float32 else None,
        picture=picture_path,
        notes=notes,
    )


def _check_same_inputs(first: Run, second: Run) -> None:
    mine, theirs = first.record.inputs, second.record.inputs
    if not (differences := mine.differences(theirs)):
        return
    fix = "Run both with the same inputs."
    if mine.model.dtype != theirs.model.dtype:
        fix += (
            " A seed gives different noise in each dtype: to measure rounding, "
            "use `optpipe diff RUN --reference float32`."
        )
    lines = "".join(f"\n  {difference}" for difference in differences)
    raise InputError(f"{first.folder} and {second.folder} have different inputs:{lines}\n{fix}")


def _device_notes(run: Run, other: Run | None, devices: list[str]) -> list[str]:
    places = [(device, run.record.device) for device in devices]
    if other:
        places.append((other.record.hardware.get("name", ""), run.record.hardware.get("name", "")))
    return [
        f"The devices differ ({first} against {second}), and so may their rounding and noise."
        for first, second in places
        if first != second
    ][:1]


def _reference(float32: Outputs, baseline: Outputs, optimized: Outputs) -> Reference:
    def size(distance: Distance) -> float:
        if distance.latent_error is None:
            return float(10 ** (-distance.psnr / 20))
        return distance.latent_error

    first, second = compare(float32, baseline).worst, compare(float32, optimized).worst
    return Reference(first, second, size(second) / size(first) if size(first) > 0 else None)
