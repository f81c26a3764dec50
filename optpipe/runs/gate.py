"""Whether a run passes `--check`, `--min-speedup` and `--strict`."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from optpipe.measure import rounds
from optpipe.runs import Progress
from optpipe.runs.diff import Diff, judge_run
from optpipe.runs.folder import GATE_FILE, open_batches, open_run, save_verdict
from optpipe.runs.kind import Stock
from optpipe.runs.kinds import KINDS
from optpipe.runs.record import DAMAGE, Run, json_safe, read_json
from optpipe.runs.request import Request

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SecondRequest:
    seed: int
    captions: list[str]
    failures: list[str]
    worst: Any


@dataclass(frozen=True)
class Gate:
    passed: bool
    failures: list[str]
    speedup: float | None
    min_speedup: float | None
    strict: bool
    second: SecondRequest | None
    diff: Diff | None
    notes: list[str]


def judge_gate(run: Run, request: Request, progress: Progress) -> Gate:
    """The verdict is saved with the run, if a gate was asked for."""
    sides, min_speedup = run.record.benchmark or {}, request.min_speedup
    timed = sides.get("optimized", {})
    stock = Stock(KINDS[run.record.kind], run, progress)
    diff = judge_run(open_run(run.folder), None, stock) if request.check else None
    failures = list((diff and diff.failures) or timed.get("failures", ()))
    second = _judge_second(run.second, stock) if run.second else None
    if second and not failures:
        failures += [f"on a second request, {failure}" for failure in second.failures]
    if run.record.rows and request.compares_with_stock:
        failures += _not_finite(run)
    if request.strict:
        failures += [f"--strict forbids a fallback: {why}" for why in run.record.stats["reasons"]]
    speedup = timed.get("speedup")
    notes: list[str] = []
    if min_speedup is not None:
        speedup, notes = _judged_speedup(sides, min_speedup)
        if speedup < min_speedup:
            shown = int(speedup * 1000) / 1000  # Rounding up could reach the gate.
            failures.append(f"the speed-up of {shown:g} is below --min-speedup {min_speedup:g}")
        if not request.check and run.record.is_partly_timed:
            notes.append(
                "Only the first batch was compared with stock. --check compares every row."
            )
    gate = Gate(not failures, failures, speedup, min_speedup, request.strict, second, diff, notes)
    if not request.is_gated:
        return gate
    if not request.compares_with_stock and (earlier := _earlier_failures(run)):
        note = "No row was made, so the failed gate of an earlier command stands."
        failures = list(dict.fromkeys(earlier + failures))
        return replace(gate, passed=False, failures=failures, notes=[note])
    saved = {"format_version": FORMAT_VERSION, **json_safe(gate)}
    del saved["diff"]  # It has a file of its own.
    return replace(gate, notes=notes + save_verdict(run.folder / GATE_FILE, saved))


def _earlier_failures(run: Run) -> list[str]:
    """Only a run that was resumed with no row left to make still has a verdict."""
    try:
        saved = read_json(run.folder / GATE_FILE, FORMAT_VERSION)
        return msgspec.convert(saved.get("failures"), list[str])
    except (OSError, *DAMAGE):
        return []


def _judge_second(second: Run, stock: Stock) -> SecondRequest:
    record, inputs = second.record, second.record.inputs
    stock.caller(inputs)
    stock.progress("Comparing the second request with stock")
    baseline = stock.baseline_for(second)
    agreement = KINDS[record.kind].agreement(baseline, second.outputs, inputs.model.dtype)
    captions = [inputs.caption(row) for row in range(inputs.batch)]
    return SecondRequest(
        inputs.seed, captions, agreement.failures(record.tolerance), agreement.worst
    )


def _judged_speedup(sides: dict[str, Any], target: float) -> tuple[float, list[str]]:
    stock, optimized = sides["stock"], sides["optimized"]
    if stock.get("took_turns"):
        speedup, is_close = rounds.speedup(stock["seconds"], optimized["seconds"], target)
        note = f"The speed-up is within noise of {target:g}. More --repeats may tell them apart."
        return speedup, [note] if is_close else []
    before, after = stock["median_before_seconds"], stock["median_seconds"]
    return min(before, after) / optimized["median_seconds"], [
        "With no room for two copies of the model, the sides could not take turns. Stock took "
        f"{before:.3g} s before optimizing and {after:.3g} s after, and the gate takes the faster."
    ]


def _not_finite(run: Run) -> list[str]:
    names = [batch.folder.name for batch in open_batches(run) if not batch.outputs.is_finite()]
    more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    return [f"NaN or infinity in batch {names[0]}{more}"] if names else []
