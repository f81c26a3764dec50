"""A CUDA graph for each block, where the code between them cannot be captured."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optpipe.runtime.monitor import Monitor
from optpipe.transforms.cuda_graphs import cuda
from optpipe.transforms.cuda_graphs.graphs import NotCapturable, copy_in, graph_variant, record

Run = Callable[[list[Tensor]], list[Tensor]]
_STEADY_RUNS = 4
"""With the same new scalars, before they get a graph. A step of guidance may take three."""


@dataclass
class _Graph:
    weights: Hashable
    scalars: list[Any]
    """Those on the host, such as LoRA scales, which are read while capturing."""
    replay: Callable[[], None] | None
    """None if there can be no graph."""
    missed: deque[list[Any]] = field(default_factory=lambda: deque(maxlen=_STEADY_RUNS))
    """The scalars of the latest runs, if they were others."""

    def is_outdated_by(self, scalars: list[Any]) -> bool:
        self.missed.append(scalars)
        return self.missed.count(scalars) == _STEADY_RUNS


@dataclass
class _Kind:
    """Blocks that are alike share their buffers, so the memory is that of one block."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    latest_call: int
    graphs: dict[object, _Graph] = field(default_factory=dict)
    """By block."""


class BlockGraphs:
    def __init__(self, monitor: Monitor, max_kinds: int) -> None:
        self.is_active = False
        self._monitor, self._max_kinds = monitor, max_kinds
        self._kinds: dict[Hashable, _Kind] = {}
        self._pool: Any = None
        self._order = cuda.StreamOrder()

    def run(
        self, code: Hashable, block: object, weights: Hashable, run: Run, inputs: list[Tensor]
    ) -> list[Tensor]:
        """`run(inputs)`, which is `code` on `block`'s `weights`. The caller owns the result."""
        key = code, graph_variant.get(), *(tensor.shape for tensor in inputs)
        scalars = [tensor.item() for tensor in inputs if _is_scalar(tensor)]
        if kind := self._kinds.get(key):
            kind.latest_call = self._monitor.calls
        if kind and (graph := kind.graphs.get(block)) and graph.weights == weights:
            if graph.replay and graph.scalars == scalars:
                graph.missed.clear()
                return self._replay(kind, graph.replay, inputs)
            if not (graph.replay and graph.is_outdated_by(scalars)):
                return run(inputs)
        outputs = run(inputs)  # It also lets the libraries set themselves up.
        if not self._monitor.must_be_warm() and (kind or self._make_room()):
            with torch.inference_mode(False), torch.no_grad():
                if kind is None:
                    buffers = [t.clone() for t in inputs], [t.clone() for t in outputs]
                    kind = self._kinds[key] = _Kind(*buffers, self._monitor.calls)
                kind.graphs[block] = _Graph(weights, scalars, self._capture(kind, run, inputs))
        return outputs

    def _replay(self, kind: _Kind, replay: Callable[[], None], inputs: list[Tensor]) -> Any:
        self._order.wait_for_earlier_use(kind.outputs[0].device)
        copy_in(*([t for t in some if not _is_scalar(t)] for some in (kind.inputs, inputs)))
        replay()
        return [output.clone() for output in kind.outputs]

    def _make_room(self) -> bool:
        """Not if all are in use, or each pass would evict what the next one needs."""
        if len(self._kinds) >= self._max_kinds:
            if all(kind.latest_call >= self._monitor.calls - 1 for kind in self._kinds.values()):
                return False
            self._kinds.clear()
        return True

    def _capture(self, kind: _Kind, run: Run, inputs: list[Tensor]) -> Callable[[], None] | None:
        if len({output.device for output in kind.outputs}) != 1:
            return None
        if not any(g.replay for each in self._kinds.values() for g in each.graphs.values()):
            self._pool = cuda.new_pool()  # A pool ends with its last graph.
        pairs = zip(kind.inputs, inputs, strict=True)
        buffers = [given.clone() if _is_scalar(given) else buffer for buffer, given in pairs]
        try:
            # Nothing stays in the pool, so the graphs may replay in any order.
            replay, _ = record(
                lambda: copy_in(kind.outputs, run(buffers)), kind.outputs[0].device, self._pool
            )
        except NotCapturable:
            return None
        self._monitor.stats.captures += 1
        return replay


def _is_scalar(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.ndim
