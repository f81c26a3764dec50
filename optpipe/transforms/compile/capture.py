"""One CUDA graph of a component whose blocks are compiled and whose other layers are not."""

import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from optpipe.runtime.call import current_call
from optpipe.runtime.compat import tree_leaves
from optpipe.runtime.probe import uncapturable_in_call
from optpipe.runtime.watch import Watch, is_from_library
from optpipe.transforms.compile import NotStatic, trees
from optpipe.transforms.compile.blocks import blocks_in
from optpipe.transforms.compile.compiler import Call
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.cuda_graphs.graphs import (
    Deferred,
    GraphCache,
    GraphedForward,
    NotCapturable,
    is_capturing,
)

_TIMED_RUNS = 2  # The first may build, or plan cuDNN's attention.
_MAX_LAG = 0.1
"""How long the GPU may go on after the last launch, as a share of the host's time."""
_MAX_KINDS = 256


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
                self._state = ModelState(self.module, self.watch)
            state = self._state
            join, tensors = self.graphs.run(
                (self, state.identity, state.loose_addresses(), call.layout),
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


class GraphedIfHostBound(GraphedAroundBlocks):
    """A graph takes memory and a capture, and saves nothing while the GPU has work queued."""

    def __init__(
        self, module: nn.Module, watch: Watch, graphs: GraphCache, is_denoiser: bool
    ) -> None:
        super().__init__(module, watch, graphs, is_denoiser)
        self._lags: dict[Hashable, list[float]] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_capturing():
            return self.inner(*args, **kwargs)
        with self.graphs.monitor.turn():
            if len(self._lags) >= _MAX_KINDS:
                self._lags.clear()
            shapes = (leaf.shape for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf))
            lags = self._lags.setdefault(tuple(shapes), [])
            is_only_run = current_call.get() is None and self.graphs.monitor.is_warming_up()
            if len(lags) < _TIMED_RUNS and not is_only_run:
                self.graphs.report("no graph yet")
                return self._timed(lags, args, kwargs)
            try:
                if max(lags, default=0) > _MAX_LAG:
                    raise NotCapturable("the GPU is kept busy without one")
                result, note = self._replay(args, kwargs), "step by step"
            except Deferred as reason:
                result, note = self.inner(*args, **kwargs), str(reason)
            except NotCapturable as reason:  # No fallback: the blocks are what was promised.
                result, note = self.inner(*args, **kwargs), f"no graph, since {reason}"
            self.graphs.report(note)
            return result

    def _timed(self, lags: list[float], args: Any, kwargs: Any) -> Any:
        start = time.perf_counter()
        result = self.inner(*args, **kwargs)
        launched = time.perf_counter()
        for device in self.watch.devices:
            if device.type == "cuda" and not is_capturing():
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
