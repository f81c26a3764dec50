"""Run folders: saving one, opening one, and finding the latest."""

import contextlib
import errno
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError

from optpipe import settings
from optpipe.atomic import check_creatable, partial_sibling, write_atomically
from optpipe.errors import InputError, first_line
from optpipe.runs import all_ranks, spool
from optpipe.runs.batch.file import MAX_ROWS
from optpipe.runs.batch.folder import BATCHES, batch_folder, batch_folders
from optpipe.runs.kind import OUTPUTS_FILE
from optpipe.runs.kinds import KINDS
from optpipe.runs.record import DAMAGE, NEWEST_VERSION, Record, Run, read_json, to_json

RUNS = Path("runs")
RECORD_FILE = "run.json"
DIFF_FILE = "diff.json"
GATE_FILE = "gate.json"
_REDO_BATCH = "Give the run's command again with --resume, which makes that batch again."


class Damaged(InputError):
    """A run or a batch that has to be made again."""


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:40].strip("-")


def check_destination(out: Path | None) -> None:
    if out is None:
        check_creatable(RUNS / "run")
        return
    folder = Path(os.path.realpath(out))
    try:
        taken = os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise InputError(f"Cannot read {out}: {error.strerror}. Choose another --out.") from None
    if taken:
        resume = ", or add --resume" if os.path.isdir(folder / BATCHES) else ""  # noqa: PTH112
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out{resume}.")
    if folder == Path.cwd() or os.path.ismount(folder):
        raise InputError(f"A run cannot replace {folder}. Use a folder in it: --out {out / 'run'}")
    check_creatable(folder)


def save_run(record: Record, outputs: Any, out: Path | None) -> Run:
    """The folder appears whole or not at all, and never in place of another run."""
    stamp = f"{datetime.fromisoformat(record.created):%Y%m%d-%H%M%S}"
    wanted = Path(os.path.realpath(out or RUNS / f"{stamp}-{slug(record.profile_name) or 'run'}"))
    with _written_beside(wanted, record, outputs) as partial:
        folder = _rename_to_free_name(partial, wanted)
    for pointer in _pointers():
        with contextlib.suppress(OSError):  # A read-only cache must not fail a finished run.
            write_atomically(pointer, os.fsencode(folder))
            break
    if out and folder != wanted:
        raise InputError(f"Something else filled {out} meanwhile, so this run is in {folder}.")
    return Run(folder, record, outputs)


def save_batch(record: Record, outputs: Any, folder: Path) -> None:
    with _written_beside(folder, record, outputs) as partial:
        partial.rename(folder)


def rewrite_record(folder: Path, record: Record) -> None:
    write_atomically(folder / RECORD_FILE, to_json(record).encode())


def save_verdict(path: Path, verdict: dict[str, Any]) -> list[str]:
    return save_or_note(path, to_json(verdict).encode(), "A report will not show this verdict.")


def save_or_note(path: Path, content: bytes, advice: str) -> list[str]:
    """A note if it cannot: the verdict on a read-only run is still worth having."""
    try:
        if all_ranks.is_first():
            write_atomically(path, content)
    except OSError as error:
        return [f"Cannot write {path}: {error.strerror}. {advice}"]
    return []


@contextlib.contextmanager
def _written_beside(folder: Path, record: Record, outputs: Any) -> Iterator[Path]:
    partial = partial_sibling(folder)
    try:
        partial.mkdir(parents=True)
        if outputs:
            _write_outputs(partial, record, outputs)
        (partial / RECORD_FILE).write_text(to_json(record), encoding="utf-8")
        yield partial
    except OSError as error:  # A failed write names no file.
        error.filename = error.filename or str(folder)
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_outputs(folder: Path, record: Record, outputs: Any) -> None:
    inputs, kind = record.inputs, KINDS[record.kind]
    warning = kind.random_warning if inputs.model.random_weights else ""
    for name, arrays in kind.array_files(record, outputs).items():
        spool.save(folder / name, arrays, {"warning": warning} if warning else {})
    for row, content in enumerate(kind.row_files(record, outputs)):
        (folder / _row_name(record, row)).write_bytes(content)


def _row_name(record: Record, row: int) -> str:
    kind = KINDS[record.kind]
    number = f"{row:03}" if record.first_row is None else f"{record.first_row + row:06}"
    return f"{number}-{slug(record.inputs.caption(row)) or kind.noun}{kind.suffix}"


def has_row_files(batch: Run) -> bool:
    """Whether no row's file was cut short, as after a loss of power. Users may move them away."""
    paths = (
        batch.folder / _row_name(batch.record, row) for row in range(batch.record.inputs.batch)
    )
    kind = KINDS[batch.record.kind]
    return all(
        kind.is_whole(path.read_bytes(), batch.record, row)
        for row, path in enumerate(paths)
        if path.exists()
    )


def _rename_to_free_name(partial: Path, wanted: Path) -> Path:
    """Renaming a folder fails unless its target is absent or empty, which settles races."""
    folder = wanted
    for number in itertools.count(2):
        try:
            partial.rename(folder)
            break
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
        folder = wanted.with_name(f"{wanted.name}-{number}")
    return folder


def _pointers() -> tuple[Path, Path]:
    """The first that can be written names the last run that was started from this folder."""
    name = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()
    return settings.cache_dir() / "latest" / name, RUNS / ".latest"


def _can_create(path: Path) -> bool:
    try:
        check_creatable(path)
    except InputError:
        return False
    return True


def latest_run(of_rows: bool = False) -> Path:
    if not any(map(_can_create, _pointers())):
        raise InputError(
            "This folder and the cache are read-only, so the latest run is not known. Name the run."
        )
    records = [path for path in RUNS.glob(f"*/{RECORD_FILE}") if path.parent.name[0] != "."]
    for pointer in _pointers():
        with contextlib.suppress(OSError, ValueError):
            if (pointed := Path(os.fsdecode(pointer.read_bytes()), RECORD_FILE)).is_file():
                records.insert(0, pointed)
    if of_rows and not (records := [path for path in records if (path.parent / BATCHES).is_dir()]):
        raise InputError("There is no run of --inputs here yet. Name its folder with --out.")
    if not records:
        raise InputError("There is no run here yet. Make one with `optpipe run`, or name one.")
    return max(records, key=lambda path: path.stat().st_mtime_ns).parent


def open_run(folder: Path) -> Run:
    if folder.name == RECORD_FILE and os.path.isfile(folder):  # noqa: PTH113
        folder = folder.parent
    record = read_record(folder)
    if not record.rows:
        return _with_outputs(folder, record)
    first = next(open_batches(Run(folder, record, None)))
    whole = replace(record, inputs=first.record.inputs, texts=first.record.texts)
    return Run(folder, whole, first.outputs)


def open_batches(run: Run) -> Iterator[Run]:
    """The batches of a run of many rows, one at a time. Any other run is its own only batch."""
    if not run.record.rows:
        yield run
        return
    for folder in batch_folders(run.folder, run.record.rows.count):
        yield open_batch(folder, run.record.kind)


def open_batch(folder: Path, kind: str) -> Run:
    record = read_record(folder)
    own = batch_folder(folder.parent.parent, record.first_row or 0, record.inputs.batch)
    if own != folder or record.kind != kind or not record.lines:
        raise Damaged(f"{folder} holds other rows than it should. {_REDO_BATCH}")
    return _with_outputs(folder, record)


def read_record(folder: Path) -> Record:
    if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises on an overlong name.
        raise InputError(f"{folder} is not a folder. Name one that `optpipe run` made.")
    with _reading(folder / RECORD_FILE):
        return _read_record(folder / RECORD_FILE)


def _with_outputs(folder: Path, record: Record) -> Run:
    def read(name: str) -> dict[str, np.ndarray] | None:
        if not (folder / name).exists():
            return None
        with _reading(folder / name):
            return spool.load(folder / name)

    with _reading(folder / OUTPUTS_FILE):
        return Run(folder, record, KINDS[record.kind].read_outputs(read, record.inputs))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    is_batch = path.parent.parent.name == BATCHES
    if not path.is_file():
        fix = _REDO_BATCH if is_batch else "Name a folder that `optpipe run` made."
        raise Damaged(f"{path.parent} is not a complete run: it has no {path.name}. {fix}")
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from None
    except (*DAMAGE, SafetensorError) as error:
        fix = _REDO_BATCH if is_batch else "Make the run again."
        raise Damaged(f"{path} is damaged: {first_line(error)}. {fix}") from None


def _read_record(path: Path) -> Record:
    data = read_json(path, NEWEST_VERSION)
    record = msgspec.convert({"kind": "images"} | data, Record)  # Older runs state no kind.
    if record.kind not in KINDS:
        raise ValueError(f"its kind is not one of {', '.join(KINDS)}")
    kind = KINDS[record.kind]
    record = replace(record, inputs=msgspec.convert(record.inputs, kind.inputs_class))
    if record.rows and not 1 <= record.rows.count <= MAX_ROWS:
        raise ValueError(f"rows.count is not from 1 to {MAX_ROWS:,}")
    if record.lines and len(record.lines) != record.inputs.batch:
        raise ValueError("its lines do not fit its batch")
    kind.check_record(record)
    return record
