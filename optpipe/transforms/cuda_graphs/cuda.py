"""The few calls that touch CUDA's graph API."""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from optpipe.runtime.compat import clear_cublas_workspaces

_OWN_SEGMENT_BYTES = 10 * 2**20  # The allocator packs smaller tensors together.

capture_lock = threading.RLock()
"""PyTorch allows one capture at a time in a process, and no default-generator draws during it."""


def why_no_graphs(device: torch.device) -> str | None:
    return None if device.type == "cuda" else f"needs a CUDA device, and the model is on {device}"


def release_if_large(replaced: torch.Tensor) -> None:
    """Return a moved weight's old memory. A large one has a segment that no larger tensor fits."""
    if replaced.is_cuda and replaced.nbytes >= _OWN_SEGMENT_BYTES:
        with capture_lock:
            torch.cuda.empty_cache()


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def record(
    function: Callable[[], Any], device: torch.device, pool: Any
) -> tuple[Callable[[], None], Any]:
    """Capture `function`. Returns the way to replay it, and the outputs that replays fill."""
    graph = torch.cuda.CUDAGraph()
    with capture_lock, torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
        # cuBLAS's workspace must come from this graph's pool: torch.compile frees the shared one.
        clear_cublas_workspaces()
        collecting = gc.isenabled()
        gc.disable()  # Collecting a discarded pipeline's graph would invalidate this capture.
        try:
            with torch.cuda.graph(graph, pool, _capture_stream(device), "thread_local"):
                outputs = function()
        except RuntimeError:
            _end_failed_capture(device, pool)
            raise
        finally:
            if collecting:
                gc.enable()
            clear_cublas_workspaces()
    return graph.replay, outputs


def _end_failed_capture(device: torch.device, pool: Any) -> None:
    """An invalidated capture leaves the allocator and the default generator in capture mode."""
    with suppress(RuntimeError):  # Raised if the capture did end, as after running out of memory.
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    counter = torch.zeros(1, device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), None, _capture_stream(device), "thread_local"):
        counter += 1


class StreamOrder:
    """Orders uses of shared buffers on the GPU when callers' threads have their own streams."""

    def __init__(self) -> None:
        self._latest: dict[torch.device, tuple[int, torch.cuda.Stream]] = {}

    def wait_for_earlier_use(self, device: torch.device) -> None:
        if device.type != "cuda":
            return
        handle = torch._C._cuda_getCurrentRawStream(device.index)  # Far quicker than the object.
        earlier = self._latest.get(device)
        if earlier is None or earlier[0] != handle:
            stream = torch.cuda.current_stream(device)
            if earlier is not None:
                stream.wait_stream(earlier[1])
            self._latest[device] = handle, stream
