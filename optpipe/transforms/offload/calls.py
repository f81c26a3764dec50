"""One call's budget: what is refused before any work, and the cap that holds it to the rest."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch

from optpipe.runtime.monitor import Monitor
from optpipe.transforms.offload import cuda, decoding
from optpipe.transforms.offload.budget import Budget, Need, margin

if TYPE_CHECKING:
    from optpipe.transforms.offload.networks import Group

MAX_SIZES = 256
"""Of request, for which measurements are remembered."""
_SURE = 4
"""Times a decoding's tensors. With that much room, it is not tried beforehand."""


@dataclass
class Call:
    """Of the pipeline, or of one network by itself. The GPU keeps nothing past its end."""

    budget: Budget
    held_before: int
    loaded: list[Group] = field(default_factory=list)
    kinds: dict[Group, set[Hashable]] = field(default_factory=dict)
    """Of the passes that each has made."""
    admit_latents: Callable[[Sequence[int]], None] | None = None
    """Takes the shape of the denoiser's first input, if the arguments left the size open."""


@dataclass
class _Decoding:
    """What one of a certain size needs."""

    need: Need
    sure: int
    """A budget in which it is known to fit."""


class Offloader:
    """A pipeline's. Its networks hold their groups, and so are freed when they are dropped."""

    def __init__(
        self, device: torch.device, limit: int | None, most_blocks: int | None, monitor: Monitor
    ) -> None:
        self.device, self.most_blocks, self.monitor = device, most_blocks, monitor
        self.link = cuda.Link(device)
        self.groups: WeakSet[Group] = WeakSet()
        self.call: Call | None = None
        self._limit = limit
        self._decodings: dict[Hashable, _Decoding] = {}

    def check(self, pipeline: Any, pipeline_class: type) -> None:
        """Refuse a budget that no request could meet."""
        needs = [Need(group.name, group.floor()) for group in self.groups]
        if self._limit is not None and any(need.least > self._limit for need in needs):
            shape = decoding.latents_shape(pipeline, decoding.given_to(pipeline_class, (), {}))
            usual = self._decoding(pipeline, shape)
            subject = "A call of the default size" if usual else "This model"
            Budget(self._limit, True).require([*needs, usual.need] if usual else needs, subject)

    @contextmanager
    def serving(
        self, pipeline: Any, pipeline_class: type, args: Any, kwargs: Any
    ) -> Iterator[None]:
        """One call of the pipeline."""
        with self.calling() as call:
            given = decoding.given_to(pipeline_class, args, kwargs)
            self._admit(call, pipeline, given)
            if decoding.latents_shape(pipeline, given) is None:
                call.admit_latents = partial(self._admit, call, pipeline, given)
            try:
                yield
            finally:
                call.admit_latents = None

    @contextmanager
    def calling(self) -> Iterator[Call]:
        with self.monitor.turn():
            if self.call is not None:
                yield self.call
                return
            self.link.release()
            available = max(self.link.available(), 0)
            limit = min(self._limit or available, available)
            call = self.call = Call(Budget(limit, limit == self._limit), self.link.held())
            try:
                with self.link.capped(limit):
                    yield call
            finally:
                self.call = None
                for group in call.loaded:
                    group.unload()

    def _admit(
        self, call: Call, pipeline: Any, given: Mapping[str, Any], denoised: Sequence[int] = ()
    ) -> None:
        needs = [Need(group.name, group.pin().sizes.floor) for group in self.groups]
        shape = decoding.latents_shape(pipeline, given, denoised)
        known = self._decoding(pipeline, shape)
        call.budget.require([*needs, known.need] if known else needs)
        if shape and known and call.budget.limit < known.sure:
            self._rehearse(pipeline.vae, shape, known.need)
            # What a GPU has free wavers by less than the ballast.
            known.sure = call.budget.limit - margin(0) // 4

    def _decoding(self, pipeline: Any, shape: tuple[int, ...] | None) -> _Decoding | None:
        vae = getattr(pipeline, "vae", None)
        if not (vae and shape and (group := self._group_of(vae))):
            return None
        if len(self._decodings) > MAX_SIZES:
            self._decodings.clear()
        key = shape, vae.dtype, group.floor(), *decoding.settings_of(vae).items()
        if key not in self._decodings:
            need = Need("vae", group.floor(), decoding.decoding_peak(vae, shape))
            sure = need.weights + _SURE * need.tensors + margin(0) if need.tensors else 0
            self._decodings[key] = _Decoding(need, sure)
        return self._decodings[key]

    def _rehearse(self, vae: Any, shape: tuple[int, ...], need: Need) -> None:
        """Only the GPU can tell what cuDNN's workspaces and the allocator's gaps will add."""
        group = self._group_of(vae)
        assert group is not None
        with group.running("rehearsal", [], need=need), torch.no_grad():
            ballast = self.link.allocate(margin(0))  # For what the call will hold by then.
            type(vae).decode(vae, torch.zeros(shape, dtype=vae.dtype, device=self.device))
            del ballast
        group.unload()

    def _group_of(self, model: Any) -> Group | None:
        return next((group for group in self.groups if model in group.models.values()), None)
