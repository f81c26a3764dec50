"""A CUDA graph for each block, where the code between them cannot be captured."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optpipe.runtime.monitor import Monitor
from optpipe.transforms.cuda_graphs import cuda
from optpipe.transforms.cuda_graphs.graphs import NotCapturable, copy_in, record

Run = Callable[[list[Tensor]], list[Tensor]]


@dataclass
class _Kind:
    """Blocks that are alike share their buffers, so the memory is that of one block."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    replays: dict[object, tuple[Hashable, Callable[[], None] | None]] = field(default_factory=dict)
    """By block: the weights that it was captured with, and its graph if there can be one."""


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
        # A scalar on the host is read while capturing, and so belongs to the key.
        key = code, *(t.item() if _is_scalar(t) else t.shape for t in inputs)
        kind = self._kinds.get(key)
        if kind is None or kind.replays.get(block, (None,))[0] != weights:
            outputs = run(inputs)  # It also lets the libraries set themselves up.
            self._capture(key, block, weights, run, inputs, outputs)
            return outputs
        if (replay := kind.replays[block][1]) is None:
            return run(inputs)
        self._order.wait_for_earlier_use(kind.outputs[0].device)
        copy_in(*([t for t in some if not _is_scalar(t)] for some in (kind.inputs, inputs)))
        replay()
        return [output.clone() for output in kind.outputs]

    def _capture(
        self,
        key: Hashable,
        block: object,
        weights: Hashable,
        run: Run,
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        if self._monitor.must_be_warm():
            return
        if key not in self._kinds and len(self._kinds) >= self._max_kinds:
            self._kinds.clear()
        if not any(r for kind in self._kinds.values() for _, r in kind.replays.values()):
            self._pool = cuda.new_pool()  # A pool ends with its last graph.
        with torch.inference_mode(False), torch.no_grad():
            if key not in self._kinds:
                self._kinds[key] = _Kind([t.clone() for t in inputs], [t.clone() for t in outputs])
            kind, replay = self._kinds[key], None
            if len({output.device for output in outputs}) == 1:
                try:
                    # Nothing stays in the pool, so the graphs may replay in any order.
                    replay, _ = record(
                        lambda: copy_in(kind.outputs, run(kind.inputs)),
                        outputs[0].device,
                        self._pool,
                    )
                    self._monitor.stats.captures += 1
                except NotCapturable:
                    pass
        kind.replays[block] = weights, replay


def _is_scalar(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.ndim
