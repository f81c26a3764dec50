"""The steps of one `generate` call after its prompt: a preallocated cache, and a graph for each.

A step starts as soon as its token is chosen, on a stream of its own. Streamers, stopping criteria
and the rest of transformers' loop then run, and wait for the GPU, while that step is under way.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.families.llama import LeanLlama
from optpipe.kernels.decode_attention import locate, why_no_kernel
from optpipe.kernels.dispatch import blocks_needed, power_of_two_above
from optpipe.runtime.graphs import GraphCache, NotCapturable

LEAST_ROOM = 256
"""New tokens that a cache has room for, at least. A generous max_new_tokens costs no memory."""


def bucket_for(rows: int) -> int:
    return min(power_of_two_above(rows), 8 * blocks_needed(rows, 8))


class PreallocatedCache:
    """Storage for transformers' DynamicCache, whose layers become views of it."""

    def __init__(self, dynamic: Any, max_slots: int) -> None:
        self._layers = [layer for layer in dynamic.layers if layer.is_initialized]
        self._max_slots = max_slots
        self._stores: list[Tensor] = []
        self.capacity = 0

    def grow(self, filled: int) -> None:
        """Layer by layer, so that the cache never exists twice."""
        wanted = min(filled + max(filled // 2, LEAST_ROOM), self._max_slots)
        self.capacity = wanted if wanted > filled else filled + LEAST_ROOM
        self.show(filled)
        self._stores.clear()
        for layer in self._layers:
            rows, heads, _, head_size = layer.keys.shape
            store = layer.keys.new_empty(rows, 2, heads, self.capacity, head_size)
            store[:, 0, :, :filled], store[:, 1, :, :filled] = layer.keys, layer.values
            layer.keys, layer.values = store[:, :, :, :filled].unbind(1)
            self._stores.append(store)

    def views(self, slots: int) -> list[Tensor]:
        return [store.narrow(3, 0, slots) for store in self._stores]

    def show(self, filled: int) -> None:
        """Bring the DynamicCache up to date."""
        for layer, view in zip(self._layers, self.views(filled), strict=False):
            layer.keys, layer.values = view.unbind(1)
            if layer.is_sliding:
                layer.cumulative_length = filled


class Decoding:
    def __init__(
        self,
        lean: LeanLlama,
        graphs: GraphCache | None,
        stream: torch.cuda.Stream | None,
        dynamic: Any,
        padding: list[int],
        last_positions: Tensor,
        max_slots: int,
    ) -> None:
        """`dynamic` holds the prompt, and `padding` counts each row's masked tokens."""
        self._lean = lean
        self._graphs = graphs
        self._stream = stream
        self._padding = padding
        self._unused_rows = bucket_for(len(padding)) - len(padding)
        self._positions = self._to_bucket(last_positions.expand(len(padding), 1))
        self._filled = dynamic.get_seq_length()
        self._cache = PreallocatedCache(dynamic, max_slots)
        self._started: tuple[Tensor, ...] | None = None
        """The result of the step under way, and the inputs that must outlive it."""
        self._make_room()

    def start(self, tokens: Tensor) -> None:
        if self._started:
            return
        if self._filled == self._cache.capacity:
            self._make_room()
        self._places, self._positions = self._places + self._advance, self._positions + 1
        inputs = self._to_bucket(tokens.to(self._places.device)), self._positions, self._places
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            self._started = self._step(*inputs), *inputs

    def finish(self, tokens: Tensor) -> Tensor:
        """The last hidden states for `tokens`, which `start` may have been given already."""
        self.start(tokens)
        assert self._started
        hidden = self._started[0]
        self._wait()
        self._started = None
        self._filled += 1
        return hidden[: len(self._padding)]

    def close(self) -> None:
        """A step that was started and never finished leaves no trace."""
        self._wait()
        self._cache.show(self._filled)

    def _wait(self) -> None:
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def _to_bucket(self, column: Tensor) -> Tensor:
        column = column.long()
        return functional.pad(column, (0, 0, 0, self._unused_rows)) if self._unused_rows else column

    def _make_room(self) -> None:
        self._cache.grow(self._filled)
        views = self._cache.views(self._filled)
        lengths, batch = [self._filled - masked for masked in self._padding], len(self._positions)
        places = [locate(view, lengths, batch) for view in views]
        self._places = torch.tensor(places, device=views[0].device)
        advance = [[0, 0, row < len(lengths)] for row in range(batch)]
        self._advance = self._places.new_tensor(advance)
        self._no_kernel = why_no_kernel(views[0], self._lean.module.config.num_attention_heads)

    def _step(self, *inputs: Tensor) -> Tensor:
        def eager(*inputs: Tensor) -> Tensor:
            return self._lean.decode(*inputs, self._cache.views(self._filled + 1))

        def replay(graphs: GraphCache) -> Tensor:
            if self._no_kernel:
                raise NotCapturable(f"the decoding kernel cannot run ({self._no_kernel})")
            return graphs.run("decode", self._lean.watch, eager, inputs, checked=True)

        if self._graphs is None:
            return eager(*inputs)
        return self._graphs.step(partial(replay, self._graphs), partial(eager, *inputs))
