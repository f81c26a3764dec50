"""Giving back the pages of a memory-mapped checkpoint once they have been read."""

import ctypes
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

_MAPPINGS = Path("/proc/self/smaps")
_MAPPED_FILE = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ \d+ +(/.*)\n(?:.*\n)*?Anonymous: +(\d+) kB\n"
    rb"(?:.*\n)*?Swap: +(\d+) kB",
    re.MULTILINE,
)


def drop_clean_pages(files: Iterable[str | Path]) -> None:
    """Linux counts them against the process until the whole file is unmapped.

    No value changes: a page is read again if it is needed, and a mapping that has been written to
    is left alone.
    """
    paths = {os.fsencode(os.path.realpath(file)) for file in files}
    if not paths or not _MAPPINGS.exists():
        return
    for start, end, path, written, swapped in _MAPPED_FILE.findall(_MAPPINGS.read_bytes()):
        if path in paths and written == swapped == b"0":
            address, size = int(start, 16), int(end, 16) - int(start, 16)
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED
            )
