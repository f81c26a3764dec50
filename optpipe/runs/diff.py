"""Comparing a run with another, or with its stock baseline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optpipe.errors import InputError
from optpipe.profile import Tolerance
from optpipe.runs import Progress
from optpipe.runs.folder import latest_run, open_run
from optpipe.runs.kind import Reference
from optpipe.runs.kinds import KINDS
from optpipe.runs.record import Run
from optpipe.runs.request import choice


@dataclass(frozen=True)
class Diff:
    kind: str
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
    rows: list[Any]
    """A `Distance` or a `TextDistance` each."""
    worst: Any
    reference: Reference | None
    picture: Path | None
    baseline_texts: list[str] | None
    texts: list[str] | None
    notes: list[str]


def diff_runs(
    folders: list[Path], reference: str | None, out: Path | None, progress: Progress
) -> Diff:
    """Judge the last of up to two folders, or else the latest run."""
    if reference is not None:
        choice("--reference", reference, ("float32",))
    *earlier, run = [open_run(folder) for folder in folders or [latest_run()]]
    other = earlier[0] if earlier else None
    record, inputs, kind = run.record, run.record.inputs, KINDS[run.record.kind]
    if other:
        _check_same_inputs(other, run)
    judgement = kind.judge(run, other, reference is not None, out, progress)

    notes = [kind.random_warning] if inputs.model.random_weights else []
    notes += _device_notes(run, other, judgement.device)
    if not record.toggles.get("optimize", True):
        notes.append(f"{run.folder} ran stock, since INFERENCE_OPTIMIZE was off.")
    agreement = judgement.agreement
    failures = agreement.failures(record.tolerance)
    return Diff(
        kind=kind.name,
        baseline=other.folder if other else None,
        optimized=run.folder,
        model=inputs.model.source,
        random_weights=inputs.model.random_weights,
        passed=not failures,
        identical=agreement.identical,
        failures=failures,
        tolerance=record.tolerance,
        captions=[inputs.caption(row) for row in range(inputs.batch)],
        rows=agreement.rows,
        worst=agreement.worst,
        reference=judgement.reference,
        picture=judgement.picture,
        baseline_texts=judgement.baseline_texts,
        texts=record.texts,
        notes=notes + judgement.notes,
    )


def _check_same_inputs(first: Run, second: Run) -> None:
    if first.record.kind != second.record.kind:
        raise InputError(
            f"{first.folder} holds {first.record.kind} and {second.folder} holds "
            f"{second.record.kind}. Name two runs of one model."
        )
    mine, theirs = first.record.inputs, second.record.inputs
    if not (differences := mine.differences(theirs)):
        return
    fix = "Run both with the same inputs."
    if mine.model.dtype != theirs.model.dtype:
        fix += " To measure a dtype's rounding, use `optpipe diff RUN --reference float32`."
    lines = "".join(f"\n  {difference}" for difference in differences)
    raise InputError(f"{first.folder} and {second.folder} have different inputs:{lines}\n{fix}")


def _device_notes(run: Run, other: Run | None, device: str | None) -> list[str]:
    places = [(device, run.record.device)] if device else []
    if other:
        places.append((other.record.device, run.record.device))
        places.append((other.record.hardware.get("name", ""), run.record.hardware.get("name", "")))
    return [
        f"The devices differ ({first} against {second}), and so may their rounding and noise."
        for first, second in places
        if first != second
    ][:1]
