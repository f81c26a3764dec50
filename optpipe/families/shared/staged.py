"""A forward pass in stages, for denoisers whose pipelines keep their own sampling loop.

One graph of the whole pass would redo, at each step, what is constant in a call. Here the constant
part runs once, and its results are inputs of the graphs of the other stages.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optpipe.families.shared.fused import FusedForward
from optpipe.families.shared.hoisting import Hoisted
from optpipe.families.shared.lora import WithLoraScale
from optpipe.runtime.call import PipelineCall, current_call
from optpipe.transforms.cuda_graphs.graphs import GraphCache, is_capturing


class StagedForward(FusedForward):
    graphs: GraphCache | None = None
    """`cuda_graph` sets it."""

    def stage(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method that reads only the model and its arguments, by a graph if possible."""
        graphs = self.graphs
        if graphs is None or _is_recorded():
            return function(*args, **kwargs)
        return graphs.step(
            replay=lambda: graphs.call(function, self.watch, args, kwargs),
            eager=lambda: function(*args, **kwargs),
        )

    def run_stock(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        self.monitor.fall_back(reason)
        return self.stage(WithLoraScale(self.module, self.inner), *args, **kwargs)

    def pipeline_call(self) -> PipelineCall | None:
        """The call that this pass is a step of, if any."""
        return None if _is_recorded() else current_call.get()

    def hoisted_for(self, tensors: Sequence[Tensor | None], *settings: Any) -> Hoisted | None:
        """What follows from these inputs, until the call ends. None if not hoisting."""
        call = self.pipeline_call()
        if not (self.hoisted and call and call.is_undisturbed):
            return None
        return call.branch((self, self.watch.version, settings), tensors, Hoisted)


def _is_recorded() -> bool:
    return torch.compiler.is_compiling() or is_capturing()
