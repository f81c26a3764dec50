"""Whether a run passes `--check` and `--min-speedup`."""

import gc
from dataclasses import dataclass

from optpipe.runs import Progress
from optpipe.runs.diff import Diff, diff_runs
from optpipe.runs.record import Run


@dataclass(frozen=True)
class Gate:
    passed: bool
    failures: list[str]
    speedup: float | None
    min_speedup: float | None
    diff: Diff | None


def judge_gate(run: Run, check: bool, min_speedup: float | None, progress: Progress) -> Gate:
    timed = run.record.benchmark["optimized"] if run.record.benchmark else {}
    diff = None
    if check:
        gc.collect()  # The stock model takes the place of the optimized one.
        diff = diff_runs([run.folder], None, None, progress)
    failures = list((diff and diff.failures) or timed.get("failures", ()))
    if min_speedup is not None and timed["speedup"] < min_speedup:
        shown = int(timed["speedup"] * 1000) / 1000  # Rounding up could reach the gate.
        failures.append(f"the speed-up of {shown:g} is below --min-speedup {min_speedup:g}")
    return Gate(not failures, failures, timed.get("speedup"), min_speedup, diff)
