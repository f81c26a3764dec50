"""CUDA graphs of an offloaded denoiser, in a call that keeps all its blocks on the GPU.

A graph holds the weights' addresses, so it ends when they leave, and every call captures anew.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from optpipe.runtime.call import current_call
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.watch import Watch
from optpipe.transforms.cuda_graphs.graphs import Deferred, GraphCache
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
        self._residence: Residence | None = None
        self._captures_left = 0
        self._probed: set[Hashable] = set()

    def follow(self, residence: Residence | None) -> None:
        """The weights have moved."""
        self._residence, self._captures_left = residence, MAX_CAPTURES
        for watch in self._watches:
            watch.graphs.clear()

    def defer_if_new(self, key: Hashable, watch: Watch) -> None:
        residence, call = self._residence, current_call.get()
        place = call and place_of(call.pipeline)
        if not (residence and residence.plan.fits_graphs):
            raise Deferred("no graph, since one needs every block on the GPU, and room to spare")
        if not place or len(place[0]) - place[1] < MIN_STEPS_LEFT or not self._captures_left:
            raise Deferred("no graph, since one would not earn its cost within the call")
        if not residence.settle():  # This pass overlaps with the copies, which a capture cannot.
            raise Deferred("no graph yet")
        self._captures_left -= (key, watch.version) not in watch.refusals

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
        """Eager passes have warmed it up, and one probe serves prompts of every length."""
        kind = key[: -len(inputs)], watch.version
        probe = (lambda: None) if kind in self._probed else uncapturable_reason
        graph = super()._capture(key, watch, device, function, lambda *_: None, inputs, probe)
        if len(self._probed) > MAX_SIZES:
            self._probed.clear()
        self._probed.add(kind)
        return graph
