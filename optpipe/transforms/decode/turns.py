"""Letting the `generate` calls of several threads take turns by step."""

from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import DynamicCache, StoppingCriteria

from optpipe.runtime import ranks
from optpipe.runtime.monitor import Monitor
from optpipe.transforms.decode.cache import has_unused_layers
from optpipe.transforms.decode.causal import rope_that_follows_length


class TakingTurns(StoppingCriteria):
    """A criterion that never stops a call, but lets go of the model until the next forward pass.

    Other threads thus run while this one waits for its token, or for its streamer. Sampling stays
    inside the turn, as no thread may draw from the GPU's generator while another captures a graph.
    """

    def __init__(self, monitor: Monitor, config: Any, cache: Any) -> None:
        self._monitor = monitor
        self._config = config
        self._cache = cache
        self._experts = config._experts_implementation

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> bool:
        if self._may_interleave:
            self._monitor.step_aside()
        return False

    @cached_property
    def _may_interleave(self) -> bool:
        """Not if the model holds part of a call's state, or if ranks must keep to one order."""
        return (
            type(self._cache) is DynamicCache
            and not has_unused_layers(self._cache)
            and self._config._experts_implementation == self._experts
            and not rope_that_follows_length(self._config)
            and ranks.world_size() == 1
        )
