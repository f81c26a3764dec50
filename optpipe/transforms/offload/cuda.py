"""The calls that touch CUDA's streams, events and memory."""

import mmap
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from optpipe.runtime.monitor import logger
from optpipe.transforms.cuda_graphs.cuda import capture_lock

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU.


def why_no_offload(device: torch.device) -> str | None:
    return None if device.type == "cuda" else f"needs a CUDA device, and the model is on {device}"


@dataclass
class _Cap:
    """The allocator has one for each GPU, so calls that overlap share it."""

    fraction: float
    """As the program had set it."""
    held: int
    limits: list[int] = field(default_factory=list)

    def share_of(self, total: int) -> float:
        allowed = (self.held + sum(self.limits)) / total if self.limits else 1.0
        return min(allowed, self.fraction)


_caps: dict[torch.device, _Cap] = {}
_caps_lock = threading.Lock()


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
        with _caps_lock:
            return min(free, int(self._cap().fraction * total) - self.held())

    @contextmanager
    def capped(self, limit: int) -> Iterator[None]:
        """The allocator may add `limit` bytes. There it frees its cache, and only then raises."""
        total = torch.cuda.mem_get_info(self.device)[1]
        with _caps_lock:
            cap = _caps[self.device] = self._cap()
            cap.limits.append(limit)
            torch.cuda.set_per_process_memory_fraction(cap.share_of(total), self.device)
        try:
            yield
        finally:
            with _caps_lock:
                cap.limits.remove(limit)
                if not cap.limits:
                    del _caps[self.device]
                torch.cuda.set_per_process_memory_fraction(cap.share_of(total), self.device)

    def _cap(self) -> _Cap:
        fraction = torch.cuda.get_per_process_memory_fraction(self.device)
        return _caps.get(self.device) or _Cap(fraction, self.held())


def _unpin(pages: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())
