"""Which networks are on the GPU, and with how many of their blocks.

Activations depend on the request, so they are measured. The first pass on inputs of a new size
streams every block, which needs the least memory; later passes keep as many as then fit.
"""

import gc
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.figures import memory_size
from optpipe.runtime.call import current_call
from optpipe.runtime.compat import version_of
from optpipe.transforms.offload.budget import Budget, Need, margin
from optpipe.transforms.offload.calls import MAX_SIZES, Call, Offloader
from optpipe.transforms.offload.graphs import OffloadedGraphs
from optpipe.transforms.offload.layout import Layout, divide
from optpipe.transforms.offload.plan import Plan, Sizes, plan
from optpipe.transforms.offload.residence import Residence
from optpipe.transforms.offload.slabs import Slab


class Group:
    """Networks that come and go together: usually one, or a denoiser and its ControlNet."""

    def __init__(self, offloader: Offloader, denoises: bool) -> None:
        self.models: dict[str, nn.Module] = {}
        self.layers: dict[nn.Module, nn.Module] = {}
        """See `streamed_layers`."""
        self.graphs: list[OffloadedGraphs] = []
        self.is_running = False
        self.offloader = offloader
        self._denoises = denoises
        self._layout: Layout | None = None
        self._residence: Residence | None = None
        self._working: dict[Hashable, int] = {}
        """By kind of pass, the most memory that was held beside the weights."""
        self._planned_for: int | None = None
        """None while the plan is the least."""
        self._fingerprint: list[object] | None = None
        """Of the weights, while a callback may write to them."""
        self._ran: dict[Slab, None] = {}
        """The blocks of this pass so far."""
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
            self._working.clear()  # A LoRA adds activations, and the order is learnt again.
            self._layout = None  # Each other slab is then freed as its tensors leave it.
            self._layout = Layout(models, self.layers, self.offloader.link, intact)
        return self._layout

    def unload(self) -> None:
        if self._residence is not None:
            self._residence.close()
            self._move_to(None)
            self.offloader.link.release()

    def _move_to(self, residence: Residence | None) -> None:
        self._residence, self._fingerprint = residence, None
        for graphs in self.graphs:
            graphs.follow(residence)

    def unpin(self) -> None:
        self.unload()
        self._layout, self._ran = None, {}

    def announce(self, module: nn.Module) -> None:
        """A block is about to compute."""
        if self._residence is None or self._layout is None:
            return
        if (slab := self._layout.of_carrier.get(module)) is not None:
            self._residence.announce(slab)
            self._ran[slab] = None

    def absent(self, layer: nn.Module) -> Slab | None:
        """The slab with this layer's matrices, unless they are on the GPU."""
        slab = self._layout and self._layout.of_carrier.get(self.layers[layer])
        return None if not slab or slab.is_away else slab

    def visit(self, slab: Slab) -> Any:
        assert self._residence is not None
        return self._residence.visit(slab)

    def run(self, entry: Hashable, inputs: Sequence[Tensor], compute: Callable[[], Any]) -> Any:
        """One pass, and another with every block streamed if those that stay crowd it out."""
        versions = list(map(version_of, inputs))
        try:
            with self.running(entry, inputs):
                return compute()
        except torch.OutOfMemoryError:
            if not self._is_repeatable() or versions != list(map(version_of, inputs)):
                raise
        gc.collect()  # The first attempt's activations.
        with self.running(entry, inputs, streams_all=True):
            return compute()

    @contextmanager
    def running(
        self,
        entry: Hashable,
        inputs: Sequence[Tensor],
        streams_all: bool = False,
        need: Need | None = None,
    ) -> Iterator[None]:
        """One pass. `need` is what a refusal says of it."""
        kind = entry, *map(_size_class, inputs)
        with self.offloader.calling() as call:
            if self._denoises and inputs and (admit := call.admit_latents):
                call.admit_latents = None
                admit(inputs[0].shape)
            with self._learning_from_failure(call, kind, need):
                residence = self._load(call, kind, streams_all)
                self.is_running, self._ran = True, {}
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

    def _load(self, call: Call, kind: Hashable, streams_all: bool) -> Residence:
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
        is_known = returns and kinds <= self._working.keys() and not streams_all
        working = max(map(self._working.__getitem__, kinds)) if is_known else None
        if self._residence is None or self._has_outgrown_plan(working):
            sizes = self._layout.sizes
            call.budget.require([Need(self.name, sizes.floor)])
            room = 0 if working is None else call.budget.limit - working - margin(working)
            chosen = self._plan(sizes, room, working)
            self._planned_for = working if room > sizes.floor else None
            if self._residence is None or chosen != self._residence.plan:
                self.unload()
                self.offloader.link.release()  # Or a small plan would split a large free segment.
                self._move_to(Residence(self._layout, chosen, self.offloader.link))
                call.loaded += [] if self in call.loaded else [self]
            self._report(chosen, len(self._layout.blocks), call.budget)
        assert self._residence is not None
        return self._residence

    def _plan(self, sizes: Sizes, room: int, working: int | None) -> Plan:
        """Graphs need the activations' memory once more, as they share none with eager passes."""
        chosen = plan(sizes, room, self.offloader.most_blocks, working if self.graphs else None)
        this = current_call.get()
        if chosen.hoisted < len(sizes.hoisted) and not (this and this.is_undisturbed):
            return plan(sizes, room, self.offloader.most_blocks)  # Each pass reads those layers.
        return chosen

    def _has_outgrown_plan(self, working: int | None) -> bool:
        planned = self._planned_for
        if working is None or planned is None:
            return working != planned
        return working > planned + margin(planned) // 2

    @contextmanager
    def _learning_from_failure(
        self, call: Call, kind: Hashable, need: Need | None
    ) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            for model in self.models.values():
                getattr(model, "clear_cache", tuple)()  # A video's VAE would keep its past frames.
            if self._planned_for is None or not (self._layout and self._layout.blocks):
                raise call.budget.refusal(need or Need(self.name, self.floor())) from error
            too_little = self._planned_for + margin(self._planned_for)
            self._working[kind] = max(2 * too_little, call.budget.limit // 4)
            self.unload()
            error.add_note("The next call of this size will keep fewer blocks on the GPU.")
            raise

    def _is_repeatable(self) -> bool:
        """A cache would count the pass twice."""
        call = current_call.get()
        caches = any(getattr(model, "is_cache_enabled", False) for model in self.models.values())
        return self._denoises and call is not None and not caches

    def _measure(self, call: Call, kind: Hashable, weights: int) -> None:
        if any(graphs.has_pool for graphs in self.graphs):  # It would count as activations.
            return
        working = max(self.offloader.link.held() - call.held_before - weights, 0)
        ran, self._ran = self._ran, {}
        if kind not in self._working and self._layout and self._layout.follow(ran):
            self.unload()
        if len(self._working) > MAX_SIZES:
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
