"""The calls that touch CUDA's streams, events and memory."""

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from optpipe.runtime.monitor import logger
from optpipe.transforms.cuda_graphs.cuda import capture_lock

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU.


def why_no_offload(device: torch.device) -> str | None:
    return None if device.type == "cuda" else f"needs a CUDA device, and the model is on {device}"


class Link:
    """From the host to one GPU. Copies have a stream of their own; the caller's one computes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._copies = torch.cuda.Stream(device)
        self._can_pin = True

    def pinned(self, size: int, owner: object) -> Tensor:
        """Bytes that are pinned while `owner` lives. PyTorch's own would round up to 2ⁿ."""
        size += -size % mmap.PAGESIZE
        memory = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
        start = -memory.data_ptr() % mmap.PAGESIZE
        pages = memory[start : start + size]
        if size and self._can_pin:
            pages.zero_()  # Page faults on all cores, rather than one by one in the driver.
            with torch.cuda.device(self.device):
                if int(torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), size, _PORTABLE)):
                    self._stop_pinning()
                else:
                    weakref.finalize(owner, _unpin, pages).atexit = False
        return pages

    def _stop_pinning(self) -> None:
        self._can_pin = False
        logger.warning("The system pins no more memory, so offloaded weights will copy slowly.")
        with suppress(RuntimeError):  # CUDA reports the failure once more, at the next launch.
            torch.ones(1, device=self.device)

    def allocate(self, size: int) -> Tensor:
        buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._copies.wait_event(self.mark())  # Queued kernels may still use it, as another tensor.
        return buffer

    def send(self, buffer: Tensor, host: Tensor, after: torch.cuda.Event | None) -> torch.Event:
        """Start a copy once `after` has passed. The result marks its end."""
        if after is not None:
            self._copies.wait_event(after)
        with torch.cuda.stream(self._copies):
            buffer.copy_(host, non_blocking=True)
        return self._copies.record_event()

    def fetch(self, host: Tensor) -> Tensor:
        """A copy in line with the computation."""
        return host.to(self.device, non_blocking=True)

    def mark(self) -> torch.cuda.Event:
        """The end of the computation that is queued so far."""
        return torch.cuda.current_stream(self.device).record_event()

    def wait(self, event: torch.Event) -> None:
        """Later computation waits for it. The host does not."""
        torch.cuda.current_stream(self.device).wait_event(event)

    def drain(self) -> None:
        """Afterwards either end of any copy may be written or freed."""
        self._copies.synchronize()
        torch.cuda.current_stream(self.device).synchronize()

    def release(self) -> None:
        with capture_lock:
            torch.cuda.empty_cache()

    def held(self) -> int:
        """By PyTorch's allocator, which keeps what it frees: so, the peak since `release`."""
        return torch.cuda.memory_reserved(self.device)

    def available(self) -> int:
        """What the allocator could add to that."""
        free, total = torch.cuda.mem_get_info(self.device)
        cap = int(torch.cuda.get_per_process_memory_fraction(self.device) * total)
        return min(free, cap - self.held())


def _unpin(pages: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())
