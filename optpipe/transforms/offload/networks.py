"""Which networks are on the GPU, and with how many of their blocks.

Activations depend on the request, so they are measured. The first pass on inputs of a new size
streams every block, which needs the least memory; later passes keep as many as then fit.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from optpipe.figures import memory_size
from optpipe.runtime.call import current_call
from optpipe.runtime.compat import tree_leaves
from optpipe.runtime.monitor import Monitor, logger
from optpipe.transforms.offload import cuda, decoding
from optpipe.transforms.offload.budget import Budget, Need, margin
from optpipe.transforms.offload.layout import Layout, divide
from optpipe.transforms.offload.plan import Plan, plan
from optpipe.transforms.offload.residence import Residence
from optpipe.transforms.offload.slabs import Slab

_MAX_SIZES = 256
"""Of request, for which measurements are remembered."""


@dataclass
class _Call:
    """Of the pipeline, or of one network by itself. The GPU keeps nothing past its end."""

    budget: Budget
    held_before: int
    loaded: list["Group"] = field(default_factory=list)
    kinds: dict["Group", set[Hashable]] = field(default_factory=dict)
    """Of the passes that each has made."""
    denoiser_passes: int = 0


class Offloader:
    """A pipeline's. Its networks hold their groups, and so are freed when they are dropped."""

    def __init__(
        self, device: torch.device, limit: int | None, most_blocks: int | None, monitor: Monitor
    ) -> None:
        self.device, self.most_blocks, self.monitor = device, most_blocks, monitor
        self.link = cuda.Link(device)
        self.groups: WeakSet[Group] = WeakSet()
        self.call: _Call | None = None
        self._limit = limit
        self._decoding_peaks: dict[Hashable, int] = {}

    def check(self, pipeline: Any, pipeline_class: type) -> None:
        """Refuse a budget that no request could meet."""
        needs = [Need(group.name, group.floor()) for group in self.groups]
        if self._limit is not None and any(need.total > self._limit for need in needs):
            usual = self._decoding(pipeline, decoding.given_to(pipeline_class, (), {}))
            subject = "A call of the default size" if usual else "This model"
            Budget(self._limit, True).require(needs + usual, subject)

    @contextmanager
    def serving(
        self, pipeline: Any, pipeline_class: type, args: Any, kwargs: Any
    ) -> Iterator[None]:
        """One call of the pipeline."""
        with self.calling() as call:
            needs = [Need(group.name, group.pin().sizes.floor) for group in self.groups]
            needs += self._decoding(pipeline, decoding.given_to(pipeline_class, args, kwargs))
            if needs:
                call.budget.require(needs, "This call")
            yield

    @contextmanager
    def calling(self) -> Iterator[_Call]:
        with self.monitor.turn():
            if self.call is not None:
                yield self.call
                return
            self.link.release()
            available = self.link.available()
            limit = min(self._limit or available, available)
            call = self.call = _Call(Budget(limit, limit == self._limit), self.link.held())
            try:
                yield call
            finally:
                self.call = None
                for group in call.loaded:
                    group.unload()

    def _decoding(self, pipeline: Any, given: dict[str, Any]) -> list[Need]:
        vae = getattr(pipeline, "vae", None)
        group = next((group for group in self.groups if vae in group.models.values()), None)
        if not (vae and group and (shape := decoding.latents_shape(pipeline, given))):
            return []
        if len(self._decoding_peaks) > _MAX_SIZES:
            self._decoding_peaks.clear()
        if (
            key := (shape, vae.dtype, *decoding.settings_of(vae).items())
        ) not in self._decoding_peaks:
            self._decoding_peaks[key] = decoding.decoding_peak(vae, shape)
        return [Need("vae", group.floor(), self._decoding_peaks[key])]


class Group:
    """Networks that come and go together: usually one, or a denoiser and its ControlNet."""

    def __init__(self, offloader: Offloader, denoises: bool) -> None:
        self.models: dict[str, nn.Module] = {}
        self.layers: dict[nn.Module, nn.Module] = {}
        """See `streamed_layers`."""
        self.is_running = False
        self.offloader = offloader
        self._denoises = denoises
        self._layout: Layout | None = None
        self._residence: Residence | None = None
        self._working: dict[Hashable, int] = {}
        """By kind of pass, the most memory that was held beside the weights."""
        self._planned_for: int | None = None
        self._fingerprint: list[object] | None = None
        """Of the weights, while a callback may write to them."""
        offloader.groups.add(self)

    @property
    def name(self) -> str:
        return " with ".join(self.models)

    def floor(self) -> int:
        sizes = self._layout or divide(list(self.models.values()), self.layers)
        return sizes.sizes.floor

    def pin(self) -> Layout:
        """Store the weights in slabs, again if a LoRA, a cast or a move has changed them."""
        models = list(self.models.values())
        if self._layout is None or not self._layout.describes(models):
            self.unload()
            intact = list(filter(Slab.is_intact, self._layout.slabs if self._layout else ()))
            self._layout = None  # Each other slab is then freed as its tensors leave it.
            self._layout = Layout(models, self.layers, self.offloader.link, intact)
        return self._layout

    def unload(self) -> None:
        if self._residence is not None:
            self._residence.close()
            self._residence = self._fingerprint = None
            self.offloader.link.release()

    def unpin(self) -> None:
        self.unload()
        self._layout = None

    def announce(self, module: nn.Module) -> None:
        """A block is about to compute."""
        if self._residence is None or self._layout is None:
            return
        if (slab := self._layout.of_carrier.get(module)) is not None:
            self._residence.announce(slab)

    def absent(self, layer: nn.Module) -> Slab | None:
        """The slab with this layer's matrices, unless they are on the GPU."""
        slab = self._layout and self._layout.of_carrier.get(self.layers[layer])
        return None if not slab or slab.is_away else slab

    def visit(self, slab: Slab) -> Any:
        assert self._residence is not None
        return self._residence.visit(slab)

    @contextmanager
    def running(self, entry: Hashable, inputs: Any) -> Iterator[None]:
        """One pass."""
        kind = entry, *map(_size_class, filter(torch.is_tensor, tree_leaves(inputs)))
        with self.offloader.calling() as call:
            residence = self._load(call, kind)
            self.is_running = True
            try:
                residence.begin_pass()
                yield
            finally:
                self.is_running = False
                residence.end_turn()
            self._measure(call, kind, residence.size)
            this = current_call.get()
            if self._denoises and self._layout and this and not this.is_undisturbed:
                residence.withdraw()
                self._fingerprint = self._layout.fingerprint()

    def _load(self, call: _Call, kind: Hashable) -> Residence:
        for other in call.loaded:
            if other is not self and not other.is_running:
                other.unload()
        if self._residence is None or self._fingerprint is not None:
            layout = self.pin()
            if self._fingerprint is not None and self._fingerprint != layout.fingerprint():
                self.unload()
        assert self._layout is not None
        kinds = call.kinds.setdefault(self, set())
        # Keeping blocks gains nothing for a network that makes one pass.
        returns = bool(kinds) or (self._denoises and current_call.get() is not None)
        kinds.add(kind)
        is_known = returns and kinds <= self._working.keys()
        working = max(map(self._working.__getitem__, kinds)) if is_known else None
        if self._residence is None or self._has_outgrown_plan(working):
            call.budget.require([Need(self.name, self._layout.sizes.floor)], "This call")
            room = 0 if working is None else call.budget.limit - working - margin(working)
            chosen = plan(self._layout.sizes, room, self.offloader.most_blocks)
            self._planned_for = working
            if self._residence is None or chosen != self._residence.plan:
                self.unload()
                self._residence = Residence(self._layout, chosen, self.offloader.link)
                call.loaded += [] if self in call.loaded else [self]
            self._report(chosen, len(self._layout.blocks), call.budget)
        return self._residence

    def _has_outgrown_plan(self, working: int | None) -> bool:
        planned = self._planned_for
        if working is None or planned is None:
            return working != planned
        return working > planned + margin(planned) // 2

    def _measure(self, call: _Call, kind: Hashable, weights: int) -> None:
        working = max(self.offloader.link.held() - call.held_before - weights, 0)
        call.denoiser_passes += self._denoises
        is_first_step = self._denoises and call.denoiser_passes <= len(self.models)
        if weights + working > call.budget.limit and working > self._working.get(kind, 0):
            if is_first_step and self._planned_for is None:  # No smaller plan, and no work lost.
                call.budget.require([Need(self.name, weights, working)], "This call")
            logger.warning(
                "%s took %s of GPU memory, which is over its budget of %s.",
                self.name,
                memory_size(weights + working, math.ceil),
                memory_size(call.budget.limit),
            )
        if len(self._working) > _MAX_SIZES:
            self._working.clear()
        self._working[kind] = max(working, self._working.get(kind, 0))

    def _report(self, chosen: Plan, blocks: int, budget: Budget) -> None:
        if self._denoises:
            self.offloader.monitor.notes["offload"] = (
                f"latest call: {len(chosen.streamed)} of {blocks} blocks streamed, "
                f"in {memory_size(budget.limit)}"
            )


def _size_class(tensor: Tensor) -> int:
    """Sizes within a fifth of one another share a measurement; the margin covers that."""
    return round(4 * math.log2(tensor.numel() + 1))
