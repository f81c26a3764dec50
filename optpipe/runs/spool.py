"""Large arrays, kept in files and read a piece at a time.

Five seconds of 480p video take 388 MB in float32, their steps more, and a check has six of each.
"""

import json
import math
import mmap
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from optpipe.errors import OptpipeError

MAX_IN_MEMORY = 2**25
"""In bytes."""
_PIECE = 2**21
"""In values."""


@contextmanager
def in_temporary_folder() -> Iterator[None]:
    """It is often a small disk, and not the one that the user would look at."""
    try:
        yield
    except OSError as error:
        raise OptpipeError(
            f"Cannot write in {tempfile.gettempdir()}: {error.strerror}. "
            "Free some space there, or set TMPDIR to another folder."
        ) from error


class Spool:
    """A nameless file of `size` bytes, which lasts as long as any array that is mapped from it."""

    @in_temporary_folder()
    def __init__(self, size: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        self.content = np.asarray(np.memmap(self._file, np.uint8, "r"))
        self._file.seek(0)

    @in_temporary_folder()
    def append(self, array: np.ndarray) -> np.ndarray:
        """The same values, from the file."""
        start = self._file.tell()
        self._file.write(read(array).data)  # On a full disk, writing to the mapping would crash.
        self._file.flush()
        return self.content[start : start + array.nbytes].view(array.dtype).reshape(array.shape)


def stack(rows: Sequence[Any] | np.ndarray, dtype: Any = None) -> np.ndarray:
    """Rows of frames or of steps, as one array."""
    first = rows[0][0]
    shape, dtype = (len(rows), len(rows[0]), *first.shape), np.dtype(dtype or first.dtype)
    if (size := math.prod(shape) * dtype.itemsize) <= MAX_IN_MEMORY:
        return np.array(rows, dtype, order="C")
    spool = Spool(size)
    for item in chain.from_iterable(rows):
        spool.append(item.astype(dtype, copy=False))
    return spool.content.view(dtype).reshape(shape)


def read(part: np.ndarray) -> np.ndarray:
    """A copy. The pages that it came from are let go, or all that was ever read would add up."""
    copy = np.array(part, order="C")
    if (mapping := _mapping_of(part)) and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy


def detached(part: np.ndarray) -> np.ndarray:
    """It keeps no other part of its array in memory."""
    return part if _mapping_of(part) else part.copy()


def pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    return (read(flat[start : start + _PIECE]) for start in range(0, len(flat), _PIECE))


def _mapping_of(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


def save(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """A safetensors file. The library would hold the whole of it in memory."""
    aligned = sorted(arrays.items(), key=lambda named: -named[1].itemsize)
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, array in aligned:
        start, end = end, end + array.nbytes
        code = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        entries[name] = {"dtype": code, "shape": array.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, array in aligned:
            file.writelines(piece.data for piece in pieces(array))


def load(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a safetensors file. Those of a large one are mapped."""
    if path.stat().st_size <= MAX_IN_MEMORY:
        return safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as checked:
        names = checked.keys()
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    header_end = 8 + int.from_bytes(content[:8].tobytes(), "little")
    entries = json.loads(content[8:header_end].tobytes())

    def mapped(dtype: str, shape: list[int], data_offsets: list[int]) -> np.ndarray:
        raw = content[header_end:][slice(*data_offsets)]
        return raw.view(f"<{dtype[0].lower()}{int(dtype[1:]) // 8}").reshape(shape)

    return {name: mapped(**entries[name]) for name in names}
