"""Judging a run of many rows one row at a time, and keeping only the worst."""

import gc
import math
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.numpy

from optpipe.runs import Progress, team
from optpipe.runs.folder import open_batches
from optpipe.runs.kinds import KINDS
from optpipe.runs.many.folder import single_rows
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


def judge_rows(run: Run, other: Run | None, progress: Progress) -> Tally:
    assert run.record.rows
    tally, next_report = Tally(), time.perf_counter() + REPORT_SECONDS
    for count, (row, baseline, agreement) in enumerate(_agreements(run, other, progress), start=1):
        fails = bool(agreement.failures(run.record.tolerance))
        error = agreement.worst.severity
        judged = Judged(row, baseline, agreement, (fails, math.inf if math.isnan(error) else error))
        ranked = sorted([*tally.worst_rows, judged], key=lambda one: one.severity, reverse=True)
        tally.worst_rows = ranked[:WORST_ROWS]
        tally.agreement = (tally.agreement or agreement).joined(agreement, row.record.first_row)
        tally.failed += fails
        tally.device = None if other else baseline.record.device
        if time.perf_counter() >= next_report:
            next_report = time.perf_counter() + REPORT_SECONDS
            progress(f"Compared {count:,} of {run.record.rows.count:,} rows")
    return tally


def _agreements(run: Run, other: Run | None, progress: Progress) -> Iterator[tuple[Run, Run, Any]]:
    """Rows that need the optimized model wait on disk, until the stock one has gone."""
    kind = KINDS[run.record.kind]
    pairs = zip(rows_of(run), rows_of(other), strict=True) if other else _with_stock(run, progress)
    is_writable = team.is_first() and os.access(run.folder, os.W_OK)
    beside = run.folder if is_writable else None  # /tmp may be memory.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as name:
        waiting, template = Path(name), None
        for row, baseline in pairs:
            if agreement := kind.compare_saved(baseline, row):
                yield row, baseline, agreement
                continue
            template, text = baseline, "".join(baseline.record.texts or ())
            (waiting / f"{row.record.first_row}.txt").write_bytes(text.encode(errors="replace"))
            safetensors.numpy.save_file(
                baseline.outputs.arrays(), waiting / f"{row.record.first_row}"
            )
        if template is None:
            return
        gc.collect()
        from optpipe.runs.text.replay import feeder

        def waiting_in(*sides: Run | None) -> Iterator[Run]:
            rows = chain.from_iterable(map(rows_of, filter(None, sides)))
            return (row for row in rows if (waiting / str(row.record.first_row)).exists())

        compare_fed = feeder(run, waiting_in(run, other), progress)
        for row in waiting_in(run):
            path = waiting / str(row.record.first_row)
            outputs = kind.read_outputs(safetensors.numpy.load_file(path), row.record.inputs)
            text = path.with_suffix(".txt").read_bytes().decode()
            baseline = Run(template.folder, replace(template.record, texts=[text]), outputs)
            yield row, baseline, compare_fed(baseline.outputs, row)


def _with_stock(run: Run, progress: Progress) -> Iterator[tuple[Run, Run]]:
    progress(f"Loading {run.record.inputs.model.source}")
    caller = KINDS[run.record.kind].stock_caller(run)
    progress("Generating the stock baseline")
    for batch in open_batches(run):
        caller.use(batch.record.inputs)
        outputs = caller.record()[0]
        hardware = {"device": str(caller.device)}
        record = replace(batch.record, texts=caller.texts(outputs), hardware=hardware)
        stock = Run(batch.folder, record, outputs)
        yield from zip(single_rows(batch), single_rows(stock), strict=True)
