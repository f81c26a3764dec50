"""Finding the run that `--resume` continues, and refusing to mix two runs in it."""

import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optpipe.errors import InputError
from optpipe.profile.resolved import ALLOWANCES
from optpipe.runs.batch.folder import done_rows, saved_batches
from optpipe.runs.folder import (
    RECORD_FILE,
    Damaged,
    has_row_files,
    latest_run,
    open_batch,
    read_record,
)
from optpipe.runs.record import Record, Rows


def resumed_folder(out: Path | None, rows: Rows, profile: dict[str, Any]) -> Path | None:
    """None if `out` holds no run, so that a job can always be started with `--resume`.

    It checks what it can without the model.
    """
    if out and not os.path.isfile(out / RECORD_FILE):  # noqa: PTH113
        return None
    folder = out or latest_run(of_rows=True)
    _refuse(folder, _changed_request(folder, read_record(folder), rows, profile))
    return folder


def check_rows_are_left(folder: Path, count: int) -> None:
    """Saved rows say nothing of what the profile does now."""
    kind = read_record(folder).kind
    if all(done_rows(folder, count)) and not any(_damaged_batches(folder, count, kind)):
        raise InputError(
            f"{folder} has no row left to make, so --check would not run the optimized model. "
            "Use a new --out to check it, or compare the saved rows with "
            f"`optpipe diff {shlex.quote(str(folder))}`."
        )


def remove_damaged_batches(folder: Path, count: int, kind: str) -> list[str]:
    """Their names."""
    damaged = list(_damaged_batches(folder, count, kind))
    for batch in damaged:
        shutil.rmtree(batch)
    return [batch.name for batch in damaged]


def _damaged_batches(folder: Path, count: int, kind: str) -> Iterator[Path]:
    """A batch that merely cannot be read now, or that a newer optpipe wrote, is an error."""
    for batch in saved_batches(folder, count):
        try:
            if not has_row_files(open_batch(batch, kind)):
                yield batch
        except Damaged:
            yield batch


def version_notes(folder: Path, mine: Record) -> list[str]:
    changes = [
        f"{name} {was or 'absent'} (now {mine.versions.get(name) or 'absent'})"
        for name, was in read_record(folder).versions.items()
        if was != mine.versions.get(name)
    ]
    note = f"This run was started with {', '.join(changes)}. Saved rows were not made again."
    return [note] if changes else []


def check_same_run(folder: Path, mine: Record) -> None:
    assert mine.rows
    stored = read_record(folder)
    changes = _changed_request(folder, stored, mine.rows, mine.profile)
    changes += stored.inputs.differences(mine.inputs) if stored.kind == mine.kind else ["the model"]
    if stored.toggles != mine.toggles:
        changes.append("INFERENCE_OPTIMIZE or INFERENCE_OPTIMIZE_TRITON")
    _refuse(folder, changes)


def _changed_request(
    folder: Path, stored: Record, rows: Rows, profile: dict[str, Any]
) -> list[str]:
    if not stored.rows:
        raise InputError(f"{folder} is not a run of --inputs. Name one with --out.")
    changes = []
    if stored.rows.sha256 != rows.sha256:
        changes.append(f"the contents of the inputs file, {stored.rows.file}")
    if stored.rows.seed != rows.seed:
        changes.append(f"--seed: {stored.rows.seed} against {rows.seed}")
    changes += [
        f"the {key} of the profile, {stored.profile_name}"
        for key in ("rules", "tolerance", "shapes")  # The model and its dtype are compared loaded.
        if _deciding(stored.profile, key) != _deciding(profile, key)
    ]
    return changes


def _deciding(profile: dict[str, Any], key: str) -> Any:
    """Without what a newer `auto` or `turbo` has gained: it changes rounding at most."""
    if key == "rules":
        return [rule for rule in profile.get(key) or () if "compile_blocks" not in rule]
    if key == "tolerance":
        return {k: limit for k, limit in (profile.get(key) or {}).items() if k not in ALLOWANCES}
    return profile.get(key)


def _refuse(folder: Path, changes: list[str]) -> None:
    if changes:
        lines = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{folder} cannot be continued, since this has changed:{lines}\n"
            "Restore it, or start a new run in another --out."
        )
