"""Weights side by side in pinned memory, so that one copy takes them all to the GPU."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from optpipe.runtime.compat import DisableTorchFunctionSubclass, version_of
from optpipe.runtime.weights import storing_for
from optpipe.transforms.offload.cuda import Link
from optpipe.transforms.quantize.conversion import release_host_memory

ALIGNMENT = 512  # As PyTorch's allocator has it. Libraries choose their kernels by alignment.
_SAMPLES = 8

Run = Sequence[Tensor]
"""Tensors that must follow one another with no gap, as joined weights do. Most are alone."""


class Slab:
    """Its tensors point at the host, but for the time in which they are used on the GPU."""

    def __init__(self, runs: Sequence[Run], link: Link) -> None:
        self.tensors = list(chain(*runs))
        self.size = 0
        self._offsets: list[int] = []
        self._away: list[Tensor] | None = None
        spans = []
        for run in runs:
            start = self.size
            for tensor in run:
                self._offsets.append(self.size)
                self.size += tensor.nbytes
            spans.append((start, self.size))
            self.size += -self.size % ALIGNMENT
        with torch.inference_mode(False), DisableTorchFunctionSubclass():
            self.host = link.pinned(self.size, self)[: self.size]
            self._home = self._move_in(runs, spans)
        release_host_memory()  # Or the host would hold each small weight twice.

    def _move_in(self, runs: Sequence[Run], spans: list[tuple[int, int]]) -> list[Tensor]:
        """Each run gets a storage of its own, or saving one tensor would save the whole slab."""
        whole: Any = self.host.untyped_storage()
        base, homes = self.host.storage_offset(), []
        for run, (start, end) in zip(runs, spans, strict=True):
            storage, offset = whole[base + start : base + end], 0
            for tensor in run:
                with storing_for(tensor):
                    dense = torch.empty_like(tensor, device="meta")
                    homes.append(_view(storage, offset, dense).copy_(tensor))
                    tensor.data = homes[-1]
                offset += tensor.nbytes
        return homes

    @property
    def is_away(self) -> bool:
        return self._away is not None

    def is_intact(self) -> bool:
        """False once a cast or a move has taken a tensor out of it."""
        return list(map(_format, self.tensors)) == list(map(_format, self._away or self._home))

    def views_in(self, buffer: Tensor) -> list[Tensor]:
        """Its tensors, in a copy of `host`."""
        storage, base, views = buffer.untyped_storage(), int(buffer.storage_offset()), []
        for home, offset in zip(self._home, self._offsets, strict=True):
            with storing_for(home):
                views.append(_view(storage, base + offset, home))
        return views

    def point_at(self, views: list[Tensor]) -> None:
        self._away = views
        for tensor, view in zip(self.tensors, views, strict=True):
            tensor.data = view

    def point_home(self) -> None:
        if self._away is None:
            return
        for tensor, view, home in zip(self.tensors, self._away, self._home, strict=True):
            if tensor.data_ptr() == view.data_ptr():
                tensor.data = home
            else:  # SDXL casts its VAE in the middle of a call.
                with storing_for(tensor):
                    tensor.data = tensor.data.cpu()
        self._away = None

    def fingerprint(self) -> tuple[list[int], list[int]]:
        """A write through `.data` counts as no version, so some of the values are read too."""
        places = [
            offset + (home.nbytes - 1) * n // (_SAMPLES - 1)
            for home, offset in zip(self._home, self._offsets, strict=True)
            for n in range(_SAMPLES)
        ]
        words = self.host.view(torch.int64)[torch.tensor(places, dtype=torch.int64) // 8]
        return list(map(version_of, self.tensors)), words.tolist()


def size_of(runs: Sequence[Run]) -> int:
    sizes = (sum(tensor.nbytes for tensor in run) for run in runs)
    return sum(size + -size % ALIGNMENT for size in sizes)


def _view(storage: UntypedStorage, offset: int, like: Tensor) -> Tensor:
    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, offset // like.itemsize, like.shape, like.stride())


def _format(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
