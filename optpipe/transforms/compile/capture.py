"""One CUDA graph of a component whose blocks are compiled and whose other layers are not."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from optpipe.runtime.compat import attention_backend
from optpipe.runtime.journal import Journal
from optpipe.runtime.probe import uncapturable_in_call, why_no_probe
from optpipe.runtime.watch import Watch, is_from_library
from optpipe.transforms.compile import NotStatic, trees
from optpipe.transforms.compile.blocks import blocks_in
from optpipe.transforms.compile.compiler import Call
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.cuda_graphs.blocks import BlockGraphs
from optpipe.transforms.cuda_graphs.forward import GraphedForward
from optpipe.transforms.cuda_graphs.graphs import Deferred, GraphCache, NotCapturable, is_capturing
from optpipe.transforms.cuda_graphs.host_bound import MAX_KINDS, HostBound, shapes_in

_WHOLE = "step by step"


class GraphedAroundBlocks(GraphedForward):
    """Unlike its base, it follows configs and code too, and so can admit transformers' models."""

    is_optional = False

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
                optional=self.is_optional,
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


class GraphedIfHostBound(GraphedAroundBlocks):
    """The generic tier's graph: of the whole forward, or else of each block."""

    is_optional = True
    not_whole: str | None = None
    """Why one graph of the whole forward would be wrong, if that is known beforehand."""

    def __init__(
        self, module: nn.Module, watch: Watch, graphs: GraphCache, is_denoiser: bool
    ) -> None:
        super().__init__(module, watch, graphs, is_denoiser)
        self._host_bound = HostBound(watch, graphs.monitor)
        self._by_block: dict[Hashable, str | None] = {}
        """For each set of shapes, why each block has a graph of its own, once it has."""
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
            shapes = shapes_in(args, kwargs)
            result, note = self._host_bound.choose(
                shapes,
                eager=partial(self.inner, *args, **kwargs),
                graphed=partial(self._graphed, shapes, args, kwargs),
            )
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

    def _graphed(self, shapes: Hashable, args: Any, kwargs: Any) -> tuple[Any, str]:
        if len(self._by_block) >= MAX_KINDS:
            self._by_block.clear()
        earlier, by_block = self._state, self._by_block.get(shapes)
        try:
            if not (by_block or self.not_whole):
                return self._replay(args, kwargs), _WHOLE
            if not by_block:
                self.graphs.defer_if_new(shapes, self.watch)
                by_block = self.not_whole
        except Deferred as reason:
            deferred = str(reason)
        except NotCapturable as reason:  # No fallback: compiled blocks are what was promised.
            by_block = str(reason)
        self._block_graphs.is_active = bool(by_block)
        try:
            result = self.inner(*args, **kwargs)
        finally:
            self._block_graphs.is_active = False
        if self._state is not earlier and self._state and not self._state.is_current():
            # A call's LoRA scale does this, and describing the model for each pass would be slow.
            by_block = by_block or f"{self.watch.name} changes its own attributes"
        self._by_block[shapes] = by_block
        return result, f"block by block, since {by_block}" if by_block else deferred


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
