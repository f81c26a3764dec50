"""Comparing a run with another, or with its stock baseline."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from optpipe.errors import InputError, OptpipeError
from optpipe.profile import Tolerance
from optpipe.runs import Progress, all_ranks
from optpipe.runs.batch.folder import BATCHES
from optpipe.runs.batch.judge import Tally, judge_rows, rows_of
from optpipe.runs.folder import DIFF_FILE, latest_run, open_run, save_or_note, save_verdict
from optpipe.runs.kind import Judgement, Reference, Stock
from optpipe.runs.kinds import KINDS
from optpipe.runs.media import picture
from optpipe.runs.media.inputs import QUANTIZED
from optpipe.runs.record import Run, json_safe
from optpipe.runs.request import choice

FORMAT_VERSION = 1
VIDEO_VERSION = 2
"""Of the diff of a run of videos."""


@dataclass(frozen=True)
class Many:
    count: int
    failed: int
    """How many rows are outside the tolerance."""
    numbers: list[int]
    """Of the rows shown, the worst first."""
    lines: list[int]
    """Where each is in the inputs file."""
    batches: list[Path]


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
    many: Many | None = None
    """Set for a run of many rows. `rows`, `captions` and the texts are then only the worst."""

    def row_name(self, index: int) -> str:
        if not self.many:
            return str(index)
        return f"{self.many.numbers[index]} (line {self.many.lines[index]})"


def diff_runs(
    folders: list[Path], reference: str | None, out: Path | None, progress: Progress
) -> Diff:
    """Judge the last of up to two folders, or else the latest run."""
    if reference is not None:
        choice("--reference", reference, ("float32",))
    *earlier, run = [open_run(folder) for folder in folders or [latest_run()]]
    stock = Stock(KINDS[run.record.kind], run, progress)
    return judge_run(run, earlier[0] if earlier else None, stock, reference, out)


def judge_run(
    run: Run, other: Run | None, stock: Stock, reference: str | None = None, out: Path | None = None
) -> Diff:
    record, inputs, kind = run.record, run.record.inputs, KINDS[run.record.kind]
    if other:
        check_same_inputs(other, run)
    captions, texts, many = [inputs.caption(row) for row in range(inputs.batch)], record.texts, None
    # That says nothing of the run, so it must not replace an earlier verdict or picture.
    with_itself = other is not None and other.folder.samefile(run.folder)
    path = _check_flags(run, reference, out)
    if with_itself and not out:
        path = None
    if record.rows:
        tally = judge_rows(run, other, stock)
        judgement = _judgement(tally)
        worst = [judged.row for judged in tally.worst_rows]
        captions = [row.record.inputs.caption(0) for row in worst]
        texts = [text for row in worst for text in row.record.texts or ()] or None
        many = Many(
            count=record.rows.count,
            failed=tally.failed,
            numbers=[row.record.first_row or 0 for row in worst],
            lines=[line for row in worst for line in row.record.lines or ()],
            batches=[row.folder for row in worst],
        )
    else:
        judgement = kind.judge(run, other, stock, reference is not None)
    unsaved, notes = [], [kind.random_warning] if inputs.model.random_weights else []
    if path:
        content = picture.draw(judgement.pairs, record.row_count, inputs.model.random_weights)
        unsaved = save_or_note(path, content, "Choose a place with --out.")
        # A report shows the run's own picture beside its verdict, so both must be of one diff.
        own = run.folder / picture.FILE_NAME
        is_kept = path == own and not unsaved
        if path != own and not with_itself:
            is_kept = not save_or_note(own, content, "")
        if is_kept and kind.name == "video":
            notes += _save_videos(run, judgement.pairs)

    notes += _device_notes(run, other, judgement.device) + stock.notes
    if inputs.model.fingerprint.startswith(QUANTIZED):
        notes.append("The export cannot tell whether the baseline has its original's weights.")
    if not record.toggles.get("optimize", True):
        notes.append(f"{run.folder} ran stock, since INFERENCE_OPTIMIZE was off.")
    agreement = judgement.agreement
    failures = agreement.failures(record.tolerance)
    notes += agreement.notes(record.tolerance) + _remap_notes(run, other) + _rate_notes(run, other)
    notes += _step_notes(run, other, agreement.rows, failures)
    diff = Diff(
        kind=kind.name,
        baseline=other.folder if other else None,
        optimized=run.folder,
        model=inputs.model.source,
        random_weights=inputs.model.random_weights,
        passed=not failures,
        identical=agreement.identical,
        failures=failures,
        tolerance=record.tolerance,
        captions=captions,
        rows=agreement.rows,
        worst=agreement.worst,
        reference=judgement.reference,
        picture=None if unsaved else path,
        baseline_texts=judgement.baseline_texts,
        texts=texts,
        notes=notes + judgement.notes + unsaved,
        many=many,
    )
    if with_itself:
        return replace(diff, notes=[*diff.notes, "This compares a run with itself."])
    version = VIDEO_VERSION if kind.name == "video" else FORMAT_VERSION
    saved = {"format_version": version, **json_safe(diff)}
    return replace(diff, notes=diff.notes + save_verdict(run.folder / DIFF_FILE, saved))


def _save_videos(run: Run, pairs: list[picture.Pair]) -> list[str]:
    """Beside the picture, for a report: the baseline is kept nowhere else. It returns notes."""
    if not all_ranks.is_first():
        return []
    for earlier in run.folder.iterdir():
        if re.fullmatch(r"diff-\d{3,6}\.mp4", earlier.name):
            earlier.unlink()
    advice = "A report will not play the baseline."
    notes = []
    for pair in pairs:
        try:
            content = picture.side_by_side((pair.baseline, pair.candidate), run.record.inputs.fps)
        except OptpipeError as error:  # The verdict is still worth having.
            return [f"{error} {advice}"]
        notes += save_or_note(run.folder / picture.VIDEO_NAME.format(pair.number), content, advice)
    return notes


def _check_flags(run: Run, reference: str | None, out: Path | None) -> Path | None:
    """Where the picture goes, if there is one."""
    if reference and run.record.rows:
        raise InputError(f"--reference takes one batch. Name a folder in {run.folder / BATCHES}.")
    if run.record.kind != "text":
        return picture.checked_path(out, run.folder)
    if out:
        raise InputError("--out is for a picture, and a diff of text has none. Leave it out.")
    return None


def _judgement(tally: Tally) -> Judgement:
    worst = tally.worst_rows
    agreement = replace(tally.agreement, rows=[judged.agreement.worst for judged in worst])
    if worst[0].row.record.kind == "text":
        texts = [text for judged in worst for text in judged.baseline.record.texts or ()]
        return Judgement(agreement, tally.device, baseline_texts=texts or None)
    pairs = [
        picture.Pair(
            judged.row.record.first_row or 0,
            judged.row.record.inputs.caption(0),
            judged.agreement.worst,
            judged.baseline.outputs.frames[0],
            judged.row.outputs.frames[0],
        )
        for judged in worst
    ]
    return Judgement(agreement, tally.device, pairs=pairs)


def check_same_inputs(first: Run, second: Run) -> None:
    if first.record.kind != second.record.kind:
        raise InputError(
            f"{first.folder} holds {first.record.kind} and {second.folder} holds "
            f"{second.record.kind}. Name two runs of one model."
        )
    mine, theirs = first.record.inputs, second.record.inputs
    is_many = first.record.rows or second.record.rows
    differences = _row_differences(first, second) if is_many else _differences(first, second)
    if not differences:
        return
    fix = "Run both with the same inputs."
    if mine.model.dtype != theirs.model.dtype:
        fix += " To measure a dtype's rounding, use `optpipe diff RUN --reference float32`."
    lines = "".join(f"\n  {difference}" for difference in differences)
    raise InputError(f"{first.folder} and {second.folder} have different inputs:{lines}\n{fix}")


def _differences(first: Run, second: Run) -> list[str]:
    """Frames are compared one by one, so the rate at which they play does not count."""
    mine, theirs = first.record.inputs, second.record.inputs
    return mine.differences(
        replace(theirs, fps=mine.fps) if first.record.kind == "video" else theirs
    )


def _row_differences(first: Run, second: Run) -> list[str]:
    """Those of the first row that has any. Neither the file's format nor the batches count."""
    counts = [run.record.rows.count if run.record.rows else "none" for run in (first, second)]
    if counts[0] != counts[1]:
        return ["rows of --inputs: {} against {}".format(*counts)]
    for number, (mine, theirs) in enumerate(zip(rows_of(first), rows_of(second), strict=True)):
        if differences := _differences(mine, theirs):
            return [f"row {number}: {difference}" for difference in differences]
    return []


def _step_notes(run: Run, other: Run | None, rows: list[Any], failures: list[str]) -> list[str]:
    """Final images alone may fail a right run and pass a wrong one."""
    if not run.record.is_judged_by_step:
        return []
    if other:
        note = "Two runs are compared by their final images. One alone is judged by its steps."
        return [note] if failures and run.outputs.trace else []
    note = "Where steps were not saved, or not on this type of device, only final images count."
    return [note] if any(math.isfinite(row.psnr) and not row.steps for row in rows) else []


def _rate_notes(run: Run, other: Run | None) -> list[str]:
    if not (other and run.record.kind == "video"):
        return []
    first, second = other.record.inputs.fps, run.record.inputs.fps
    note = f"--fps differs ({first} against {second}), and some pipelines then make other frames."
    return [note] if first != second else []


def _remap_notes(run: Run, other: Run | None) -> list[str]:
    """The stock baseline is loaded with the run's own remap_keys."""
    is_remapped = all(
        any(
            entry.get("rule") == "remap_keys" and entry.get("sites") for entry in side.record.report
        )
        for side in (run, other or run)
    )
    note = "Both sides were loaded through remap_keys, so this proves nothing about the remap."
    return [note] if is_remapped else []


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
