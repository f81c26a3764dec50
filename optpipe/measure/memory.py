"""Peak memory over a stretch of work."""

import gc
import re
from pathlib import Path

import torch

from optpipe.runtime.compat import clear_cublas_workspaces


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
            self._resident_is_reset = _reset_peak_resident()

    def read(self) -> dict[str, int]:
        """Bytes by kind; empty where the system cannot tell."""
        if self._device.type == "cuda":
            return {
                "allocated": torch.cuda.max_memory_allocated(self._device),
                "reserved": torch.cuda.max_memory_reserved(self._device),
            }
        status = Path("/proc/self/status").read_text() if self._resident_is_reset else ""
        found = re.search(r"VmHWM:\s*(\d+) kB", status)
        return {"resident": int(found[1]) * 1024} if found else {}


def _reset_peak_resident() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True
