"""One CUDA graph of a component whose blocks are compiled and whose other layers are not."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from optpipe.runtime.probe import find_uncapturable
from optpipe.runtime.watch import Watch, is_from_library
from optpipe.transforms.compile import NotStatic, trees
from optpipe.transforms.compile.blocks import blocks_in
from optpipe.transforms.compile.compiler import Call
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.cuda_graphs.graphs import (
    GraphCache,
    GraphedForward,
    NotCapturable,
    is_capturing,
)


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
        if found := find_uncapturable(lambda: _split_result(call, inputs)):
            return found
        if sum(block.fallbacks for block in blocks) > fallbacks:
            return "has blocks that are not compiled"
        return None if state.is_current() else "changes its own attributes"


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
