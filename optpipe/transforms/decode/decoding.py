"""The steps of one `generate` call after its prompt: a preallocated cache, and a graph for each.

A step starts as soon as its token is chosen, on a stream of its own. Streamers, stopping criteria
and the rest of transformers' loop then run, and wait for the GPU, while that step is under way.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.attention.decode_attention import locate, why_no_kernel
from optpipe.kernels.dispatch import blocks_needed, power_of_two_above
from optpipe.runtime.probe import find_uncapturable
from optpipe.runtime.watch import Watch
from optpipe.transforms.cuda_graphs.graphs import GraphCache, NotCapturable
from optpipe.transforms.decode.causal import UnusualModel
from optpipe.transforms.decode.midway import Guard

LEAST_ROOM = 256
"""New tokens that a cache has room for, at least. A generous max_new_tokens costs no memory."""


class Blocks(Protocol):
    def unsupported_reason(self) -> str | None:
        """Why the model's own forward pass must run, if it must."""

    def decode(
        self, tokens: Tensor, positions: Tensor, places: Tensor, caches: Sequence[Tensor]
    ) -> Tensor:
        """The logits for [batch, 1] tokens. Each layer has its own places and cache."""


def bucket_for(rows: int) -> int:
    return min(power_of_two_above(rows), 8 * blocks_needed(rows, 8))


class PreallocatedCache:
    """Storage for transformers' DynamicCache, whose layers become views of it."""

    def __init__(self, dynamic: Any, max_slots: int) -> None:
        self._layers = [layer for layer in dynamic.layers if layer.is_initialized]
        kinds = {(x.shape, x.dtype) for layer in self._layers for x in (layer.keys, layer.values)}
        if len(kinds) != 1:
            raise UnusualModel("caches tensors of several shapes")
        self._max_slots = max_slots
        self.stores: list[Tensor] = []
        self.capacity = 0

    def grow(self, filled: int) -> None:
        """Layer by layer, so that the cache never exists twice."""
        wanted = min(filled + max(filled // 2, LEAST_ROOM), self._max_slots)
        self.capacity = wanted if wanted > filled else filled + LEAST_ROOM
        self.show(filled)
        self.stores.clear()
        for layer in self._layers:
            rows, heads, _, head_size = layer.keys.shape
            store = layer.keys.new_empty(rows, 2, heads, self.capacity, head_size)
            store[:, 0, :, :filled], store[:, 1, :, :filled] = layer.keys, layer.values
            layer.keys, layer.values = store[:, :, :, :filled].unbind(1)
            self.stores.append(store)

    def views(self, slots: int) -> list[Tensor]:
        return [store.narrow(3, 0, slots) for store in self.stores]

    def hand_over(self) -> None:
        """Leave the DynamicCache with plain tensors of its own, as stock does."""
        self.stores.clear()
        for layer in self._layers:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()

    def show(self, filled: int) -> None:
        """Bring the DynamicCache up to date."""
        for layer, view in zip(self._layers, self.views(filled), strict=False):
            layer.keys, layer.values = view.unbind(1)
            if layer.is_sliding:
                layer.cumulative_length = filled


@dataclass(frozen=True)
class Steps:
    """Runs a model's steps, in graphs if it can."""

    blocks: Blocks
    heads: int
    graphs: GraphCache | None
    watch: Watch
    key: Hashable
    """All that the graphs depend on, and `watch` does not cover."""
    stream: torch.cuda.Stream | None
    guard: Guard | None
    """For a call in which the user's code runs between the steps."""

    def run(self, inputs: Sequence[Tensor], cache: PreallocatedCache, slots: int) -> Tensor:
        def eager(*inputs: Any) -> Tensor:
            tokens, positions, places = inputs
            return self.blocks.decode(tokens, positions, places, cache.views(slots))

        def checked_eager() -> Tensor:
            self.check()  # Or a new hook would be called for a step that is then discarded.
            return eager(*inputs)

        def uncapturable_reason() -> str | None:
            self.check()
            found = find_uncapturable(partial(eager, *inputs))
            return found and f"the model {found}"

        def replay(graphs: GraphCache) -> Tensor:
            if reason := why_no_kernel(cache.stores[0], self.heads):
                raise NotCapturable(f"the decoding kernel cannot run ({reason})")
            if self.guard:
                self.guard.check_addresses()
            return graphs.run(
                self.key, self.watch, eager, inputs, uncapturable_reason, checked=True, at_once=True
            )

        if self.graphs is None:
            return checked_eager()
        return self.graphs.step(partial(replay, self.graphs), checked_eager)

    def check(self) -> None:
        if self.guard:
            self.guard.check()


class Decoding:
    _places: Tensor
    _advance: Tensor
    """What each step adds to the places."""

    def __init__(
        self, steps: Steps, dynamic: Any, padding: list[int], last_positions: Tensor, max_slots: int
    ) -> None:
        """`dynamic` holds the prompt, and `padding` counts each row's masked tokens."""
        self._steps = steps
        self._padding = padding
        self._unused_rows = bucket_for(len(padding)) - len(padding)
        self._filled = dynamic.get_seq_length()
        self._cache = PreallocatedCache(dynamic, max_slots)
        self._make_room()
        self._positions = self._to_bucket(last_positions.expand(len(padding), 1))
        self._started: tuple[Tensor, ...] | None = None
        """The result of the step under way, and the inputs that must outlive it."""

    def start(self, tokens: Tensor) -> Tensor:
        if self._started:
            return self._started[0]
        if self._filled == self._cache.capacity:
            self._make_room()
        self._places, self._positions = self._places + self._advance, self._positions + 1
        inputs = self._to_bucket(tokens), self._positions, self._places
        if stream := self._steps.stream:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream) if stream else nullcontext():
            self._started = self._steps.run(inputs, self._cache, self._filled + 1), *inputs
        return self._started[0]

    def finish(self, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens`, which `start` may have been given already."""
        logits = self.start(tokens)
        self._steps.check()
        self._wait()
        self._started = None
        self._filled += 1
        return logits[: len(self._padding)]

    def close(self, cache_is_kept: bool) -> None:
        """A step that was started and never finished leaves no trace."""
        self._wait()
        self._cache.show(self._filled)
        if cache_is_kept:
            self._cache.hand_over()

    def _wait(self) -> None:
        if stream := self._steps.stream:
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def _to_bucket(self, column: Tensor) -> Tensor:
        column = column.to(self._places)
        return functional.pad(column, (0, 0, 0, self._unused_rows)) if self._unused_rows else column

    def _make_room(self) -> None:
        self._cache.grow(self._filled)
        views = self._cache.views(self._filled)
        lengths = [self._filled - masked for masked in self._padding]
        batch = len(lengths) + self._unused_rows
        places = [locate(view, lengths, batch) for view in views]
        self._places = torch.tensor(places, device=views[0].device)
        self._advance = self._places.new_tensor([[0, 0, n < len(lengths)] for n in range(batch)])
