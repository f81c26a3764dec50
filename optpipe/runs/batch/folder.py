"""The folder of a run of many rows. A batch is done exactly when its own folder is there."""

import contextlib
import os
import re
import shutil
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from optpipe.errors import InputError
from optpipe.runs.record import Run

BATCHES = "batches"
LOCK = ".lock"


@contextlib.contextmanager
def lock(path: Path) -> Iterator[None]:
    try:
        held = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing {path.parent}. Let it end first.") from None
    with held:
        yield


def batch_folder(folder: Path, first_row: int, size: int) -> Path:
    return folder / BATCHES / f"{first_row:06}-{first_row + size - 1:06}"


def _spans(folder: Path, count: int) -> Iterator[tuple[int, int]]:
    """The first row and the size of each batch, in order."""
    sizes = array("H", [0]) * count  # By first row. A list of names would be far larger.
    if (folder / BATCHES).is_dir():
        with os.scandir(folder / BATCHES) as entries:
            for entry in entries:
                if found := re.fullmatch(r"([0-9]{6})-([0-9]{6})", entry.name):
                    first, last = int(found[1]), int(found[2])
                    if first <= last < min(count, first + 2**15):
                        sizes[first] = last - first + 1
    reached = 0
    for first, size in enumerate(sizes):
        if size and first >= reached:
            reached = first + size
            yield first, size


def done_rows(folder: Path, count: int) -> bytes:
    """A byte for each row: 1 if it is saved."""
    done = bytearray(count)
    for first, size in _spans(folder, count):
        done[first : first + size] = b"\1" * size
    return bytes(done)


def batch_folders(folder: Path, count: int) -> Iterator[Path]:
    """In the order of their rows. An unfinished run is refused."""
    if (done := done_rows(folder, count).count(1)) < count:
        raise InputError(
            f"{folder} is unfinished: it has {done:,} of {count:,} rows. "
            "Give its `optpipe run` command again, with --resume."
        )
    return saved_batches(folder, count)


def saved_batches(folder: Path, count: int) -> Iterator[Path]:
    return (batch_folder(folder, first, size) for first, size in _spans(folder, count))


def remove_partial_batches(folder: Path) -> None:
    """What a killed process was writing."""
    with os.scandir(folder / BATCHES) as entries:
        for entry in entries:
            if entry.name.startswith(".partial-"):
                shutil.rmtree(entry.path, ignore_errors=True)


def remove_if_empty(folder: Path) -> None:
    """A run whose first call was refused must not stand in the way of the mended command."""
    with contextlib.suppress(OSError):
        (folder / BATCHES).rmdir()
        for name in ("run.json", LOCK):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def single_rows(batch: Run) -> Iterator[Run]:
    """Each row of a batch, as a run of its own that is only in memory."""
    record = batch.record
    for row in range(record.inputs.batch):
        own = replace(
            record,
            inputs=record.inputs.only(row),
            texts=record.texts and [record.texts[row]],
            first_row=(record.first_row or 0) + row,
            lines=record.lines and [record.lines[row]],
        )
        yield Run(batch.folder, own, batch.outputs.only(row))
