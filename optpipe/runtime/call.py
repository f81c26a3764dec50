"""One call of a pipeline, and what its denoiser keeps from step to step. Nothing outlives it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

MAX_BRANCHES = 8
T = TypeVar("T")

current_call: ContextVar[PipelineCall | None] = ContextVar("pipeline_call", default=None)
loop_observer: ContextVar[Callable[[Any, Any], None] | None] = ContextVar("loop", default=None)
"""Told each step's denoiser output and latents, where a graph of the whole loop hides them."""


@dataclass(eq=False)
class _Branch:
    owner: Hashable
    tensors: Sequence[Any]
    versions: list[int]
    kept: Any


class PipelineCall:
    def __init__(
        self, pipeline: Any, rules: Collection[str], is_undisturbed: bool, eta: Any = None
    ) -> None:
        self.pipeline = pipeline
        self.rules = rules
        """Those of this pipeline's profile. Its denoiser may be shared, under another profile."""
        self.is_undisturbed = is_undisturbed
        """Whether only diffusers' code runs between steps. A callback might write to a weight."""
        self.edits = 0
        """The times that a callback has changed a tensor, if `watching_callbacks` was used."""
        self.notes: dict[Hashable, Any] = {}
        self._branches: list[_Branch] = []
        self._eta = eta

    @cached_property
    def adds_noise(self) -> bool:
        from optpipe.runtime.noise import adds_noise  # It imports torch.

        return adds_noise(self.pipeline.scheduler, self._eta)

    def watching_callbacks(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The pipeline's arguments. Only `cache_steps` needs this, and it waits for the GPU."""
        if "cache_steps" not in self.rules:
            return kwargs
        from optpipe.runtime.callbacks import NAMES, WatchedCallback

        def count() -> None:
            self.edits += 1

        names = filter(lambda name: callable(kwargs.get(name)), NAMES)
        return kwargs | {name: WatchedCallback(kwargs[name], count) for name in names}

    def branch(self, owner: Hashable, tensors: Sequence[Any], new: Callable[[], T]) -> T:
        """What `new` made for the denoiser's passes that get these tensors: one guidance branch.

        Most pipelines pass the very same ones at each step. Comparing others waits for the GPU.
        """
        known = [
            b for b in self._branches if (b.owner, b.versions) == (owner, _versions(b.tensors))
        ]
        matches = (
            branch
            for same in (operator.is_, _equal)
            for branch in known
            if all(map(same, branch.tensors, tensors))
        )
        found = next(matches, None) or _Branch(owner, tensors, _versions(tensors), new())
        others = [branch for branch in self._branches if branch is not found]
        self._branches = [*others, found][-MAX_BRANCHES:]
        return found.kept

    def count_steps(self) -> int:
        """Image-to-image pipelines run only the end of their scheduler's timesteps."""
        return vars(self.pipeline).get("_num_timesteps") or len(self.pipeline.scheduler.timesteps)


def _versions(tensors: Sequence[Any]) -> list[int]:
    return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]


def _equal(old: Any, new: Any) -> bool:
    if old is new or old is None or new is None:
        return old is new
    return (old.dtype, old.device) == (new.dtype, new.device) and old.equal(new)


@contextmanager
def calling(
    pipeline: Any,
    stock_class: type,
    rules: Collection[str],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Iterator[PipelineCall]:
    from optpipe.runtime.between_steps import runs_users_code  # It imports `target`.

    is_undisturbed = not runs_users_code(pipeline, stock_class, (*args, *kwargs.values()))
    given = kwargs
    if "cache_steps" in rules:
        parameters = list(inspect.signature(stock_class.__call__).parameters.values())[1:]
        defaults = {parameter.name: parameter.default for parameter in parameters}
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    call = PipelineCall(pipeline, rules, is_undisturbed, given.get("eta"))
    token = current_call.set(call)
    try:
        yield call
    finally:
        current_call.reset(token)
