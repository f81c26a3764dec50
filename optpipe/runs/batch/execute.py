"""A run of many rows: check them all, load once, and save batch after batch."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from optpipe.errors import InputError, OptpipeError
from optpipe.profile import Profile
from optpipe.runs import Progress, all_ranks, folder
from optpipe.runs.batch.file import Row, RowFile
from optpipe.runs.batch.folder import (
    BATCHES,
    LOCK,
    batch_folder,
    batch_folders,
    done_rows,
    lock,
    remove_if_empty,
    remove_partial_batches,
)
from optpipe.runs.batch.resume import check_same_run, remove_damaged_batches, version_notes
from optpipe.runs.execute import Trial, prepare
from optpipe.runs.kind import AnyCaller, Kind
from optpipe.runs.record import MANY_ROWS_VERSION, Record, Run
from optpipe.runs.request import Request
from optpipe.runtime import ranks

MAX_NOTES = 20
REPORT_SECONDS = 5


def execute_rows(
    kind: Kind,
    request: Request,
    profile: Profile,
    file: RowFile,
    out: Path | None,
    resumed: Path | None,
    progress: Progress,
) -> Run | None:
    """`resumed` is the folder to continue. A rank with nothing more to do gets None."""
    taken, check = kind.row_check(request, profile)
    for row in file.rows(taken, request.seed):
        with file.at(row.line):
            check(row)
    size, notes = _batch_size(min(request.batch or kind.rows_batch, file.count), profile)
    notes += file.notes(taken)
    for note in notes:
        progress(note)
    first_rows = list(islice(file.rows(taken, request.seed), size))
    together = all_ranks.computes_together(profile)

    def load(stock: bool) -> AnyCaller:
        progress(f"Loading {request.source(profile)}")
        prompts, labels = (
            (text,) if text else () for text in (first_rows[0].prompt, first_rows[0].label)
        )
        caller = prepare(
            replace(request, prompts=prompts, labels=labels, batch=1), profile, kind, stock=stock
        )
        caller.use(kind.row_inputs(caller, request, first_rows))
        caller.in_step = together
        return caller

    trial = Trial(kind, request, profile, load, progress)
    mine = trial.record()
    is_split = any(entry["rule"] == "parallel" and entry["sites"] for entry in mine.report)
    together = trial.caller.in_step = together and is_split
    mine = replace(
        mine,
        format_version=max(MANY_ROWS_VERSION, mine.format_version),
        inputs=trial.caller.inputs.only(0),
        notes=notes,
        rows=file.identity(request.seed),
    )
    with ExitStack() as held:
        place, done = _enter_folder(mine, out, resumed, held, progress)
        resume_notes = version_notes(place, mine)
        if saved := done.count(1):
            progress(f"Resuming {place}, which has {saved:,} of {file.count:,} rows")
        else:
            progress(f"Saving in {place}")
        if request.benchmark and (together or all_ranks.is_first()):
            trial.time_optimized()
        sharers = 1 if together else ranks.world_size()
        batches = _batches(file.rows(taken, request.seed), done, size)
        meter = _Meter(file.count, saved, sharers, progress)
        for rows in islice(batches, ranks.rank() % sharers, None, sharers):
            _run_batch(trial, rows, place if all_ranks.is_first() or not together else None)
            meter.advance(len(rows))
        all_ranks.wait()
        if not (together or all_ranks.is_first()):
            return None
        seconds = meter.seconds
        trial.caller.use(kind.row_inputs(trial.caller, request, first_rows))
        trial.make_second_request()
        trial.time_rivals()
        if all_ranks.is_first():
            last = replace(trial.record(), notes=resume_notes)
            _finish(place, last, seconds if saved < file.count else None)
        if together:
            all_ranks.wait()
    run = folder.open_run(place)
    notes = run.record.notes
    if saved == file.count:
        notes = [*notes, "No row was left to make: the outputs are those of an earlier command."]
    # As measured now: an earlier benchmark is not this command's, and JSON has lost infinities.
    now = trial.record()
    record = replace(run.record, notes=notes, benchmark=now.benchmark)
    if request.strict:
        record = replace(record, stats=_with_every_fallback(run, now.stats))
    return replace(run, record=record, second=trial.second)


def _with_every_fallback(run: Run, stats: dict[str, Any]) -> dict[str, Any]:
    """Other ranks, and earlier commands, counted theirs in their own batches."""
    assert run.record.rows
    reasons: dict[str, int] = {}
    for batch in batch_folders(run.folder, run.record.rows.count):
        reasons |= folder.read_record(batch).stats.get("reasons", {})
    reasons |= stats["reasons"]
    return stats | {"reasons": reasons, "fallbacks": sum(reasons.values())}


def _batch_size(size: int, profile: Profile) -> tuple[int, list[str]]:
    if size > 1 and any(
        rule.name == "cache_steps" and getattr(rule, "threshold", None) for rule in profile.rules
    ):
        return 1, ["Rows run one at a time: a cache_steps threshold follows a batch's worst row."]
    return size, []


def _enter_folder(
    mine: Record, out: Path | None, resumed: Path | None, held: ExitStack, progress: Progress
) -> tuple[Path, bytes]:
    """The run's folder, and the rows that it has. Every rank gets the same answer."""
    assert mine.rows
    place, done = Path(), b""
    if all_ranks.is_first():
        place = resumed.resolve() if resumed else folder.save_run(mine, None, out).folder
        held.enter_context(lock(place / LOCK))
        for others in place.glob(f"{LOCK}-*"):  # A rank can outlive the first, and go on writing.
            with lock(others):
                pass
        check_same_run(place, mine)
        if not resumed and ranks.world_size() == 1:
            held.callback(remove_if_empty, place)
        (place / BATCHES).mkdir(exist_ok=True)
        remove_partial_batches(place)
        for name in remove_damaged_batches(place, mine.rows.count, mine.kind):
            progress(f"Batch {name} is damaged, and will be made again")
        done = done_rows(place, mine.rows.count)
        if not all(done):  # They were about other outputs.
            for name in (folder.DIFF_FILE, folder.GATE_FILE):
                (place / name).unlink(missing_ok=True)
    place = Path(os.fsdecode(all_ranks.from_first(os.fsencode(place))))
    if not all_ranks.is_first():
        if not place.is_dir():
            raise InputError(f"Rank {ranks.rank()} cannot see {place}. Put --out on a shared disk.")
        held.enter_context(lock(place / f"{LOCK}-{ranks.rank()}"))
        check_same_run(place, mine)
    return place, all_ranks.from_first(done)


def _batches(rows: Iterable[Row], done: bytes, size: int) -> Iterator[list[Row]]:
    """The rows that are left. A batch's rows are consecutive, since its name is their span."""
    for is_done, stretch in groupby(rows, lambda row: done[row.number]):
        while not is_done and (batch := list(islice(stretch, size))):
            yield batch


def _run_batch(trial: Trial, rows: list[Row], place: Path | None) -> None:
    trial.caller.use(trial.kind.row_inputs(trial.caller, trial.request, rows))
    outputs, trial.timings["call_seconds"] = trial.caller.record()
    if place:
        record = trial.record(outputs)
        record = replace(
            record,
            format_version=max(MANY_ROWS_VERSION, record.format_version),
            first_row=rows[0].number,
            lines=[row.line for row in rows],
        )
        folder.save_batch(record, outputs, batch_folder(place, rows[0].number, len(rows)))


def _finish(place: Path, last: Record, seconds: float | None) -> None:
    """Sum the batches up in run.json. `seconds` is None if they were all there already."""
    stored = folder.read_record(place)
    assert stored.rows
    if missing := done_rows(place, stored.rows.count).count(0):
        raise OptpipeError(f"{place} lacks {missing:,} rows. Add --resume to make them again.")
    notes = dict.fromkeys([*stored.notes, *last.notes])
    for batch in batch_folders(place, stored.rows.count):
        if len(notes) < MAX_NOTES:
            notes |= dict.fromkeys(folder.read_record(batch).notes)
    if seconds is not None:
        timings = last.timings | {"call_seconds": seconds}
        stored = replace(
            stored, report=last.report, stats=last.stats, cache=last.cache, timings=timings
        )
    folder.rewrite_record(
        place, replace(stored, notes=list(notes), benchmark=last.benchmark or stored.benchmark)
    )


class _Meter:
    """Says how far the run is, every few seconds. Other ranks are taken to keep this one's pace."""

    def __init__(self, count: int, saved: int, sharers: int, progress: Progress) -> None:
        self._count, self._saved, self._sharers = count, saved, sharers
        self._progress = progress
        self._made = 0
        self._start = self._next_report = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def advance(self, rows: int) -> None:
        self._made += rows * self._sharers
        done = min(self._saved + self._made, self._count)
        if time.perf_counter() >= self._next_report or done == self._count:
            self._next_report = time.perf_counter() + REPORT_SECONDS
            pace = self._made / self.seconds
            left = timedelta(seconds=round((self._count - done) / pace))
            self._progress(f"{done:,} of {self._count:,} rows, {pace:,.2f} a second, {left} left")
