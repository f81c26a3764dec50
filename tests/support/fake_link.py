"""A stand-in for the GPU's side of offloading, with the same pitfalls.

A copy happens only when something waits for it, and new memory is full of NaN. Under `watching`,
computing with a weight on the host is an error, as is a copy over memory that may still be read.
Beyond its cap it runs out of memory.
"""

import weakref
from collections import deque
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optpipe.transforms.offload import cuda


def _span(tensor):
    return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes


class FakeLink:
    activations = 0
    """What a pass is said to have needed."""
    free = cap = 2**40

    def __init__(self, device):
        self.sent, self.fetched, self.waited, self.peak = [], [], 0, 0
        self._queue, self._done = deque(), 0
        self._pinned, self._allocated = weakref.WeakKeyDictionary(), weakref.WeakSet()
        self._clock, self._reads, self._has_computed = 0, {}, False

    def pinned(self, size, owner):
        self._pinned[owner] = pages = torch.zeros(size, dtype=torch.uint8)
        return pages

    def allocate(self, size):
        buffer = torch.full((size,), 255, dtype=torch.uint8)
        self._allocated.add(buffer.untyped_storage())
        self.peak = max(self.peak, self.weights())
        return buffer

    def weights(self):
        return sum(storage.nbytes() for storage in self._allocated)

    def send(self, buffer, host, after):
        start, end = _span(buffer)
        latest = max((t for address, t in self._reads.items() if start <= address < end), default=0)
        assert latest <= (after or 0), "a copy may overwrite weights that are being read"
        buffer.fill_(255)
        self._queue.append((buffer, host))
        self.sent.append(len(host))
        return self._done + len(self._queue)

    def fetch(self, host):
        self.fetched.append(len(host))
        return self.allocate(len(host)).copy_(host)

    def _compute(self):
        self._has_computed = True
        if self.held() > self.cap:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def mark(self):
        return self._clock

    def wait(self, event):
        self._compute()
        self._copy_until(event)

    def _copy_until(self, event):
        while self._done < event:
            buffer, host = self._queue.popleft()
            buffer.copy_(host)
            self._done += 1
            self.waited += 1

    def drain(self):
        self._copy_until(self._done + len(self._queue))
        self._reads.clear()

    def release(self):
        self._has_computed = False

    def held(self):
        return self.weights() + self.activations * self._has_computed

    def available(self):
        return self.free

    @contextmanager
    def capped(self, limit):
        self.cap = limit
        try:
            yield
        finally:
            del self.cap

    def watching(self):
        return _Reads(self)


class _Reads(TorchDispatchMode):
    def __init__(self, link):
        super().__init__()
        self.link = link

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        link = self.link
        if not func.is_view and func.__name__.partition(".")[0] not in _MOVES:
            link._clock += 1
            hosts = list(map(_span, link._pinned.values()))
            plain = (x for x in tree_leaves(args) if type(x) in (torch.Tensor, torch.nn.Parameter))
            on_host = set()
            for tensor in (x for x in plain if x.numel() and x.ndim):
                address = tensor.data_ptr()
                link._reads[address] = link._clock * (tensor.untyped_storage() in link._allocated)
                if tensor.numel() > max(tensor.shape):  # A pipeline may move a vector itself.
                    on_host.add(any(start <= address < end for start, end in hosts))
            assert len(on_host) < 2, f"{func} is given a weight that is on the host"
        return func(*args, **(kwargs or {}))


_MOVES = {"copy_", "fill_", "set_", "empty_like", "_to_copy", "index", "new_empty"}


def install(monkeypatch):
    monkeypatch.setattr(cuda, "why_no_offload", lambda device: None)
    monkeypatch.setattr(cuda, "Link", FakeLink)
    monkeypatch.setattr("optpipe.transforms.offload.budget.MIN_MARGIN", 0)
