"""One call of a pipeline, and what its denoiser keeps from step to step. Nothing outlives it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

MAX_BRANCHES = 4

current_call: ContextVar[PipelineCall | None] = ContextVar("pipeline_call", default=None)


class PipelineCall:
    def __init__(self, pipeline: Any, is_undisturbed: bool) -> None:
        self.pipeline = pipeline
        self.is_undisturbed = is_undisturbed
        """Whether only diffusers' code runs between steps. A callback might write to a weight."""
        self._branches: OrderedDict[Hashable, tuple[Any, dict[str, Any]]] = OrderedDict()

    def branch(self, owner: Hashable, tensors: Sequence[Any]) -> dict[str, Any]:
        """Notes for the denoiser's calls that get these very tensors: one guidance branch."""
        key = owner, *map(_identity, tensors)
        _, notes = self._branches.setdefault(key, (tensors, {}))  # Held, so that no id is reused.
        self._branches.move_to_end(key)
        if len(self._branches) > MAX_BRANCHES:
            self._branches.popitem(last=False)
        return notes

    def count_steps(self) -> int:
        """Image-to-image pipelines run only the end of their scheduler's timesteps."""
        return vars(self.pipeline).get("_num_timesteps") or len(self.pipeline.scheduler.timesteps)


def _identity(tensor: Any) -> Hashable:
    return id(tensor), 0 if tensor is None or tensor.is_inference() else tensor._version


@contextmanager
def calling(pipeline: Any, stock_class: type, arguments: Sequence[Any]) -> Iterator[None]:
    own_code = stock_class.__module__, type(getattr(pipeline, "scheduler", None)).__module__
    is_stock = all(module.startswith("diffusers.") for module in own_code)
    token = current_call.set(PipelineCall(pipeline, is_stock and not any(map(callable, arguments))))
    try:
        yield
    finally:
        current_call.reset(token)
