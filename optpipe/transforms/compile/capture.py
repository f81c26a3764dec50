"""One CUDA graph of a component whose blocks are compiled and whose other layers are not."""

import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from optpipe.errors import StrictError
from optpipe.runtime.call import current_call
from optpipe.runtime.compat import attention_backend, tree_leaves
from optpipe.runtime.journal import Journal
from optpipe.runtime.probe import uncapturable_in_call, why_no_probe
from optpipe.runtime.watch import Watch, is_from_library
from optpipe.transforms.compile import NotStatic, trees
from optpipe.transforms.compile.blocks import blocks_in
from optpipe.transforms.compile.compiler import Call
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.cuda_graphs.blocks import BlockGraphs
from optpipe.transforms.cuda_graphs.graphs import (
    Deferred,
    GraphCache,
    GraphedForward,
    NotCapturable,
    is_capturing,
)

_TIMED_RUNS = 3  # The first may build, and the second may be cache_steps' rehearsal.
_MAX_LAG = 0.1
"""How long the GPU may go on after the last launch, as a share of the host's time."""
_MAX_KINDS = 256
_WHOLE = "step by step"


class GraphedAroundBlocks(GraphedForward):
    """Unlike its base, it follows configs and code too, and so can admit transformers' models."""

    def __init__(
        self, module: nn.Module, watch: Watch, graphs: GraphCache, is_denoiser: bool
    ) -> None:
        super().__init__(module, watch, graphs, is_denoiser)
        self._state: ModelState | None = None

    def _replay(self, args: Any, kwargs: Any) -> Any:
        try:
            call = Call("forward", self.inner, *trees.split_arguments(args, kwargs))
            if self._state is None or not self._state.is_current():
                self._state = None  # It holds the old weights, and there may be no new one.
                self._state = ModelState(self.module, self.watch)
            state = self._state
            join, tensors = self.graphs.run(
                (self, state.identity, state.loose_addresses(), call.layout, attention_backend()),
                self.watch,
                lambda *inputs: _split_result(call, inputs),
                call.tensors,
                uncapturable_reason=lambda: (
                    (found := self._uncapturable_reason(call, state))
                    and f"{self.watch.name} {found}"
                ),
                checked=True,
            )
        except NotStatic as error:
            raise NotCapturable(f"{self.watch.name} {error}") from None
        return join(iter(tensors))

    def _uncapturable_reason(self, call: Call, state: ModelState) -> str | None:
        if reason := why_no_probe(self.module):
            return reason
        blocks = blocks_in(self.module)
        compiled = {module for block in blocks for module in block.module.modules()}
        for module in (module for module in self.module.modules() if module not in compiled):
            for part in (module, getattr(module, "processor", module)):
                if not is_from_library(part):
                    return f"runs the custom {type(part).__name__} outside its blocks"
            if module.training:
                return "is in training mode (call eval())"
        if state.is_mixed:
            return "keeps a tensor on the host"
        device = next(iter(self.watch.devices))
        inputs = [tensor.to(device, copy=True) for tensor in call.tensors]
        fallbacks = sum(block.fallbacks for block in blocks)
        with _transformers_as_in_a_capture():
            if found := uncapturable_in_call(call.function, *call.arguments_with(inputs)):
                return found
        if sum(block.fallbacks for block in blocks) > fallbacks:
            return "has blocks that are not compiled"
        return None if state.is_current() else "changes its own attributes"


@dataclass
class _Kind:
    """Of call, by its tensors' shapes."""

    lags: list[float] = field(default_factory=list)
    by_block: str | None = None
    """Why each block has a graph of its own, once it has."""


class GraphedIfHostBound(GraphedAroundBlocks):
    """A graph takes memory and a capture, and saves nothing while the GPU has work queued."""

    not_whole: str | None = None
    """Why one graph of the whole forward would be wrong, if that is known beforehand."""

    def __init__(
        self, module: nn.Module, watch: Watch, graphs: GraphCache, is_denoiser: bool
    ) -> None:
        super().__init__(module, watch, graphs, is_denoiser)
        self._kinds: dict[Hashable, _Kind] = {}
        self._block_graphs = BlockGraphs(graphs.monitor, graphs.max_graphs)
        self._refreshed_in = -1

    def install(self, journal: Journal) -> None:
        super().install(journal)
        for block in blocks_in(self.module):
            journal.set(block, "block_graphs", self._block_graphs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_capturing():
            return self.inner(*args, **kwargs)
        with self.graphs.monitor.turn():
            result, note = self._fastest(args, kwargs)
            self.graphs.report(note)
            if note != _WHOLE:
                self._let_go_of_old_weights()
            return result

    def _let_go_of_old_weights(self) -> None:
        """Once a call, and while the GPU works."""
        if self._refreshed_in != self.graphs.monitor.calls:
            self._refreshed_in = self.graphs.monitor.calls
            if not self.watch.is_current():
                self._state = None

    def _fastest(self, args: Any, kwargs: Any) -> tuple[Any, str]:
        if len(self._kinds) >= _MAX_KINDS:
            self._kinds.clear()
        shapes = tuple(leaf.shape for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf))
        kind = self._kinds.setdefault(shapes, _Kind())
        is_only_run = current_call.get() is None and self.graphs.monitor.is_warming_up()
        if max(kind.lags, default=0) > _MAX_LAG:
            return self.inner(*args, **kwargs), "no graph, since the GPU is kept busy without one"
        if len(kind.lags) < _TIMED_RUNS and not is_only_run:
            return self._timed(kind.lags, args, kwargs), "no graph yet"
        earlier = self._state
        try:
            if not (kind.by_block or self.not_whole):
                return self._replay(args, kwargs), _WHOLE
            if not kind.by_block:
                self.graphs.defer_if_new(shapes, self.watch)
                kind.by_block = self.not_whole
        except Deferred as reason:
            deferred = str(reason)
        except StrictError:  # A warm-up that was too short to tell must not fail a live call.
            deferred = "no graph, since warmup made none"
        except NotCapturable as reason:  # No fallback: compiled blocks are what was promised.
            kind.by_block = str(reason)
        self._block_graphs.is_active = bool(kind.by_block)
        try:
            result = self.inner(*args, **kwargs)
        finally:
            self._block_graphs.is_active = False
        if self._state is not earlier and self._state and not self._state.is_current():
            # A call's LoRA scale does this, and describing the model for each pass would be slow.
            kind.by_block = kind.by_block or f"{self.watch.name} changes its own attributes"
        return result, f"block by block, since {kind.by_block}" if kind.by_block else deferred

    def _timed(self, lags: list[float], args: Any, kwargs: Any) -> Any:
        start = time.perf_counter()
        result = self.inner(*args, **kwargs)
        launched = time.perf_counter()
        for device in self.watch.devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        lags.append((time.perf_counter() - launched) / (launched - start))
        return result


def _split_result(call: Call, inputs: Any) -> tuple[trees.Joiner, list[Tensor]]:
    results = trees.Splitter(results=True)
    with _transformers_as_in_a_capture():
        layout = results.split(call.make_with(inputs))
    return trees.joiner(layout, results.classes), results.tensors


@contextmanager
def _transformers_as_in_a_capture() -> Iterator[None]:
    """transformers makes its masks differently during a capture. The runs before it must agree,
    or the blocks would meet a new kind of call when nothing can be built. Other threads get the
    same answers as before."""
    switches = sys.modules.get("transformers.utils.import_utils")
    if not hasattr(switches, "is_cuda_stream_capturing"):
        yield
        return
    with patch.object(switches, "is_cuda_stream_capturing", is_capturing):
        yield
