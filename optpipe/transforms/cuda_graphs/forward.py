"""A `forward` that goes through the cache of CUDA graphs."""

from typing import Any

import torch
from torch import nn

from optpipe.runtime.override import Override
from optpipe.runtime.watch import Watch
from optpipe.transforms.cuda_graphs.graphs import GraphCache, is_capturing


class GraphedForward(Override):
    """Replays a module's forward pass, with one graph for each kind of call."""

    equivalent = True

    def __init__(
        self, module: nn.Module, watch: Watch, graphs: GraphCache, is_denoiser: bool
    ) -> None:
        super().__init__(module)
        self.watch = watch
        self.graphs = graphs
        self.is_denoiser = is_denoiser

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_capturing():
            return self.inner(*args, **kwargs)
        return self.graphs.step(
            replay=lambda: self._replay(args, kwargs),
            eager=lambda: self.inner(*args, **kwargs),
            reported=self.is_denoiser,
        )

    def _replay(self, args: Any, kwargs: Any) -> Any:
        return self.graphs.call(self.inner, self.watch.refresh(), args, kwargs)
