"""Telling whether a graph would pay. It saves nothing while the GPU has work queued."""

import time
from collections.abc import Callable, Hashable
from typing import Any

import torch

from optpipe.runtime.call import current_call
from optpipe.runtime.compat import tree_leaves
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.watch import Watch

MAX_KINDS = 256
_TIMED_RUNS = 3  # The first may build, and the second may be cache_steps' rehearsal.
_MAX_LAG = 0.1
"""How long the GPU may go on after the last launch, as a share of the host's time."""


class HostBound:
    def __init__(self, watch: Watch, monitor: Monitor) -> None:
        self._watch, self._monitor = watch, monitor
        self._lags: dict[Hashable, list[float]] = {}

    def choose(
        self, shapes: Hashable, eager: Callable[[], Any], graphed: Callable[[], tuple[Any, str]]
    ) -> tuple[Any, str]:
        """A pass's result, and how it ran: `graphed`, once the GPU was seen to wait for Python."""
        if len(self._lags) >= MAX_KINDS:
            self._lags.clear()
        lags = self._lags.setdefault(shapes, [])
        is_only_run = current_call.get() is None and self._monitor.is_warming_up()
        if max(lags, default=0) > _MAX_LAG:
            return eager(), "no graph, since the GPU is kept busy without one"
        if len(lags) < _TIMED_RUNS and not is_only_run:
            return self._timed(lags, eager), "no graph yet"
        return graphed()

    def _timed(self, lags: list[float], eager: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = eager()
        launched = time.perf_counter()
        for device in self._watch.devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        lags.append((time.perf_counter() - launched) / (launched - start))
        return result


def shapes_in(*arguments: Any) -> Hashable:
    return tuple(leaf.shape for leaf in tree_leaves(arguments) if torch.is_tensor(leaf))
