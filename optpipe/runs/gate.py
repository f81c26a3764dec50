"""Whether a run passes `--check` and `--min-speedup`."""

import gc
from dataclasses import dataclass
from typing import Any

from optpipe.runs import Progress
from optpipe.runs.diff import Diff, diff_runs
from optpipe.runs.folder import open_batches
from optpipe.runs.kinds import KINDS
from optpipe.runs.record import Run

NOTED_DRIFT = 1.1
"""The ratio of stock's two medians from which the machine is called unsteady."""


@dataclass(frozen=True)
class Gate:
    passed: bool
    failures: list[str]
    speedup: float | None
    min_speedup: float | None
    diff: Diff | None
    notes: list[str]


def judge_gate(run: Run, check: bool, min_speedup: float | None, progress: Progress) -> Gate:
    sides = run.record.benchmark or {}
    timed = sides.get("optimized", {})
    diff = None
    if check:
        gc.collect()  # The stock model takes the place of the optimized one.
        diff = diff_runs([run.folder], None, None, progress)
    failures = list((diff and diff.failures) or timed.get("failures", ()))
    failures = failures or _second_call_failures(run)
    if run.record.rows and (check or min_speedup is not None):
        failures += _not_finite(run)
    speedup = timed.get("speedup")
    notes: list[str] = []
    if min_speedup is not None:
        speedup, notes = _least_speedup(sides)
        if speedup < min_speedup:
            shown = int(speedup * 1000) / 1000  # Rounding up could reach the gate.
            failures.append(f"the speed-up of {shown:g} is below --min-speedup {min_speedup:g}")
    if min_speedup is not None and not check and is_partly_timed(run):
        notes.append("Only the first batch was compared with stock. --check compares every row.")
    return Gate(not failures, failures, speedup, min_speedup, diff, notes)


def is_partly_timed(run: Run) -> bool:
    """Whether the run has rows beyond the batch that a benchmark times and compares."""
    return run.record.rows is not None and run.record.rows.count > run.record.inputs.batch


def _least_speedup(sides: dict[str, Any]) -> tuple[float, list[str]]:
    """Against the faster of stock's two medians, with a note if they differ much."""
    before, after = sides["stock"]["median_before_seconds"], sides["stock"]["median_seconds"]
    faster, slower = sorted((before, after))
    notes = []
    if slower >= faster * NOTED_DRIFT:
        notes.append(
            f"Stock's median was {before:.3g} s before optimizing and {after:.3g} s after, so the "
            "machine's load may have changed. The gate takes the faster."
        )
    return faster / sides["optimized"]["median_seconds"], notes


def _second_call_failures(run: Run) -> list[str]:
    """A rule may keep something stale, which a first call cannot show."""
    if run.second_outputs is None:
        return []
    kind, dtype = KINDS[run.record.kind], run.record.inputs.model.dtype
    found = kind.agreement(run.outputs, run.second_outputs, dtype)[0].failures(run.record.tolerance)
    return [f"a second call departs from the first: {failure}" for failure in found]


def _not_finite(run: Run) -> list[str]:
    names = [batch.folder.name for batch in open_batches(run) if not batch.outputs.is_finite()]
    more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    return [f"NaN or infinity in batch {names[0]}{more}"] if names else []
