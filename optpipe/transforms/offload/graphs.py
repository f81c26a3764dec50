"""CUDA graphs of an offloaded denoiser, in a call that keeps all its blocks on the GPU.

A graph holds the weights' addresses, so it ends when they leave, and every call captures anew.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from optpipe.runtime.call import PipelineCall, current_call
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.watch import Watch
from optpipe.transforms.cuda_graphs.graphs import Deferred, GraphCache, NotCapturable
from optpipe.transforms.offload.calls import MAX_SIZES
from optpipe.transforms.offload.residence import Residence
from optpipe.transforms.step_cache.clock import place_of

MIN_STEPS_LEFT = 8
"""A capture takes a little longer than a pass that waits for Python."""
MAX_CAPTURES = 4
"""In a call: two guidance branches, with two kinds of attention. More would not be replayed."""


class OffloadedGraphs(GraphCache):
    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor, MAX_CAPTURES)
        self.has_pool = False
        """Whether a capture has taken memory since the weights moved. A failed one does too."""
        self._residence: Residence | None = None
        self._warm: set[Hashable] = set()
        self._probed: set[Hashable] = set()

    def follow(self, residence: Residence | None) -> None:
        """The weights have moved."""
        self._residence, self.has_pool = residence, False
        for watch in self._watches:
            watch.graphs.clear()

    def defer_if_new(self, key: Hashable, watch: Watch) -> None:
        if refusal := watch.refusals.get((key, watch.version)):
            raise NotCapturable(refusal)
        residence, call = self._residence, current_call.get()
        is_warm = (key, watch.version) in self._warm
        _remember(self._warm, (key, watch.version))
        if not (residence and residence.plan.fits_graphs):
            raise Deferred("no graph, since one needs every block on the GPU, and room to spare")
        if not call or _steps_left(call) < MIN_STEPS_LEFT or call.notes.get(self) == MAX_CAPTURES:
            raise Deferred("no graph, since one would not earn its cost within the call")
        # An eager pass chooses and checks the kernels, or overlaps with the weights' copies.
        if not (is_warm and residence.settle()):
            raise Deferred("no graph yet")
        call.notes[self] = call.notes.get(self, 0) + 1

    def _capture(
        self,
        key: Any,
        watch: Watch,
        device: torch.device,
        function: Callable[..., Any],
        warm_up: Callable[..., Any],
        inputs: Sequence[Tensor],
        uncapturable_reason: Callable[[], str | None],
    ) -> Any:
        """A probe takes several passes' time, so one serves all calls and prompt lengths."""
        self.has_pool = True
        if (kind := (key[: -len(inputs)], watch.version)) in self._probed:
            warm_up = uncapturable_reason = _nothing
        graph = super()._capture(key, watch, device, function, warm_up, inputs, uncapturable_reason)
        _remember(self._probed, kind)
        return graph


def _steps_left(call: PipelineCall) -> int:
    timesteps, index = place_of(call.pipeline) or ((), 0)
    return len(timesteps) - index


def _remember(known: set[Hashable], item: Hashable) -> None:
    if len(known) > MAX_SIZES:
        known.clear()
    known.add(item)


def _nothing(*_: Tensor) -> None:
    pass
