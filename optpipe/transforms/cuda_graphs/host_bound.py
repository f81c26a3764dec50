"""Telling whether a graph would pay. It saves nothing while the GPU has work queued."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from optpipe.runtime.call import current_call
from optpipe.runtime.compat import tree_leaves
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.watch import Watch

MAX_KINDS = 256
_BUSY = "no graph, since the GPU is kept busy without one"
_TIMED_RUNS = 3  # The first may build, and CFG's other branch may build in the second.
_MAX_LAG = 0.2
"""How long the GPU may go on after the last launch, as a share of the host's time."""


@dataclass
class _Kind:
    runs: int = 0
    waits: int = 0
    """Timed runs in a row in which the GPU waited."""


class HostBound:
    def __init__(self, watch: Watch, monitor: Monitor) -> None:
        self._watch, self._monitor = watch, monitor
        self._kinds: dict[Hashable, _Kind] = {}

    def choose(
        self, shapes: Hashable, eager: Callable[[], Any], graphed: Callable[[], tuple[Any, str]]
    ) -> tuple[Any, str]:
        """A pass's result, and how it ran: `graphed`, once the GPU was seen to wait for Python."""
        if len(self._kinds) >= MAX_KINDS:
            self._kinds.clear()
        kind = self._kinds.setdefault(shapes, _Kind())
        is_only_run = current_call.get() is None and self._monitor.is_warming_up()
        if kind.waits >= _TIMED_RUNS or (is_only_run and kind.waits == kind.runs):
            return graphed()
        kind.runs += 1
        # Now and then it looks again, since another process may have been using the GPU.
        if kind.waits or kind.runs.bit_count() == 1 or self._monitor.is_warming_up():
            result, lag = self._timed(eager)
            kind.waits = kind.waits + 1 if lag <= _MAX_LAG else 0
        else:
            result = eager()
        return result, "no graph yet" if kind.waits else _BUSY

    def _timed(self, eager: Callable[[], Any]) -> tuple[Any, float]:
        start = self._once_idle()
        result = eager()
        launched = time.perf_counter()
        return result, (self._once_idle() - launched) / (launched - start)

    def _once_idle(self) -> float:
        for device in self._watch.devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()


def shapes_in(*arguments: Any) -> Hashable:
    return tuple(leaf.shape for leaf in tree_leaves(arguments) if torch.is_tensor(leaf))
