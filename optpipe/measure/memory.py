"""Peak memory over a stretch of work, and the size of weights."""

import ctypes
import gc
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from optpipe.runtime.compat import clear_cublas_workspaces

_CGROUP = Path("/sys/fs/cgroup")
_CONTAINER_LIMITS = _CGROUP / "memory.max", _CGROUP / "memory/memory.limit_in_bytes"


class PeakMemory:
    """Measures from when it is made, after releasing what earlier work left behind."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._resident_is_reset = False
        gc.collect()
        if device.type == "cuda":
            # cuBLAS keeps a workspace for each stream, which would count against the next side.
            clear_cublas_workspaces()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        elif device.type == "cpu":
            _trim_heap()
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
                self._resident_is_reset = True

    def read(self) -> dict[str, int]:
        """Bytes by kind; empty where the system cannot tell."""
        if self._device.type == "cuda":
            return {
                "allocated": torch.cuda.max_memory_allocated(self._device),
                "reserved": torch.cuda.max_memory_reserved(self._device),
            }
        peak = _read_bytes("/proc/self/status", "VmHWM") if self._resident_is_reset else 0
        return {"resident": peak} if peak else {}

    def has_room_for_twin(self) -> bool:
        """Whether the same work would fit beside this, with half as much again to spare."""
        peak = max(self.read().values(), default=0)
        if self._device.type == "cuda":
            return 1.5 * peak < torch.cuda.mem_get_info(self._device)[0]
        if not peak:  # The system cannot tell.
            return False
        limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
        rooms = [int(limit) - peak for limit in limits if limit != "max"]
        return 1.5 * peak < min([_read_bytes("/proc/meminfo", "MemAvailable"), *rooms])


def free_memory(device: torch.device) -> int | None:
    """What this process could still allocate on a GPU. None for any other device."""
    if device.type != "cuda":
        return None
    gc.collect()
    torch.cuda.empty_cache()
    index = torch.cuda.current_device() if device.index is None else device.index
    free, total = torch.cuda.mem_get_info(index)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free, allowed - torch.cuda.memory_reserved(index))


def stored_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Views of one matrix count once."""
    total = reached = 0
    for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors):
        total += max(0, start + size - max(start, reached))
        reached = max(reached, start + size)
    return total


def _trim_heap() -> None:
    """glibc keeps what earlier work freed, which would count against whatever is measured next."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _read_bytes(path: str, key: str) -> int:
    found = re.search(rf"{key}:\s*(\d+) kB", Path(path).read_text())
    return int(found[1]) * 1024 if found else 0
