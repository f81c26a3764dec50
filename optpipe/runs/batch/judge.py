"""Judging a run of many rows one row at a time, and keeping only the worst."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from optpipe.runs.batch.folder import single_rows
from optpipe.runs.folder import open_batches
from optpipe.runs.kind import Stock
from optpipe.runs.kinds import KINDS
from optpipe.runs.record import Run

WORST_ROWS = 8
REPORT_SECONDS = 5


@dataclass(frozen=True)
class Judged:
    """One row, as each side made it."""

    row: Run
    baseline: Run
    agreement: Any
    severity: tuple[bool, float]


@dataclass
class Tally:
    worst_rows: list[Judged] = field(default_factory=list)
    """The worst first."""
    agreement: Any = None
    """Over all rows, of which it lists none."""
    failed: int = 0
    device: str | None = None
    """Where the stock model ran, if it did."""


def rows_of(run: Run) -> Iterator[Run]:
    for batch in open_batches(run):
        yield from single_rows(batch)


def judge_rows(run: Run, other: Run | None, stock: Stock) -> Tally:
    assert run.record.rows
    tally, next_report = Tally(), time.perf_counter() + REPORT_SECONDS
    kind, dtype = KINDS[run.record.kind], run.record.inputs.model.dtype
    for count, (row, baseline) in enumerate(_pairs(run, other, stock), start=1):
        agreement = kind.agreement(baseline.outputs, row.outputs, dtype)
        fails = bool(agreement.failures(run.record.tolerance))
        error = agreement.worst.severity
        judged = Judged(row, baseline, agreement, (fails, math.inf if math.isnan(error) else error))
        ranked = sorted([*tally.worst_rows, judged], key=lambda one: one.severity, reverse=True)
        tally.worst_rows = ranked[:WORST_ROWS]
        so_far, number = tally.agreement, row.record.first_row
        tally.agreement = so_far.joined(agreement, number) if so_far else agreement
        tally.failed += fails
        tally.device = None if other else baseline.record.device
        if time.perf_counter() >= next_report:
            next_report = time.perf_counter() + REPORT_SECONDS
            stock.progress(f"Compared {count:,} of {run.record.rows.count:,} rows")
    return tally


def _pairs(run: Run, other: Run | None, stock: Stock) -> Iterator[tuple[Run, Run]]:
    """Each row, and its baseline."""
    if other:
        baseline_for = KINDS[run.record.kind].saved_baselines(other, stock.progress)
        for row, saved in zip(rows_of(run), rows_of(other), strict=True):
            yield row, replace(saved, outputs=baseline_for(saved, row))
        return
    caller = stock.caller(run.record.inputs)
    stock.progress("Generating the stock baseline")
    for batch in open_batches(run):
        judged_as = replace(batch.record, tolerance=run.record.tolerance)
        outputs = stock.baseline_for(replace(batch, record=judged_as))
        hardware = {"device": str(caller.device)}
        record = replace(batch.record, texts=caller.texts(outputs), hardware=hardware)
        baseline = Run(batch.folder, record, outputs)
        yield from zip(single_rows(batch), single_rows(baseline), strict=True)
