"""The steps of one `generate` call after its prompt: a preallocated cache, and a graph for each.

A step starts as soon as its token is chosen, on a stream of its own. Streamers, stopping criteria
and the rest of transformers' loop then run, and wait for the GPU, while that step is under way.
The loop may never ask for it, so it writes only past the cache's end, and to copies of its states.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.attention.decode_attention import decode_attention, why_no_kernel
from optpipe.kernels.dispatch import blocks_needed, power_of_two_above
from optpipe.runtime.probe import find_uncapturable
from optpipe.runtime.watch import Watch
from optpipe.transforms.cuda_graphs.graphs import GraphCache, NotCapturable
from optpipe.transforms.decode.blocks import Blocks, Heads, Pass
from optpipe.transforms.decode.cache import (
    PreallocatedCache,
    read_states,
    recurrent_parts,
    with_states,
)
from optpipe.transforms.decode.causal import UnusualModel
from optpipe.transforms.decode.midway import CHANGED, Guard


def bucket_for(rows: int) -> int:
    return min(power_of_two_above(rows), 8 * blocks_needed(rows, 8))


def _step(
    blocks: Blocks, cache: PreallocatedCache, parts: list[Any], slots: int, *inputs: Tensor
) -> list[Tensor]:
    """From the tokens, counters, places and states, to the logits and the next states."""
    tokens, counters, places, *states = inputs
    attended = set()

    def attend(layer: int, heads: Heads) -> Tensor:
        if layer not in cache.stores:
            raise UnusualModel("attends to keys that it does not cache")
        attended.add(layer)
        query, key, value, cos, sin, scale, options, turning = heads
        where = cache.stores[layer].view(slots), places[layer]
        return decode_attention(query, key, value, cos, sin, *where, scale, options, turning)

    recurrent = with_states(parts, states)
    step = Pass(tokens, counters[:-1], attend, counters[-1, 0], recurrent_parts=recurrent)
    logits, next_states = blocks.logits(step), read_states(recurrent)
    if attended != set(cache.stores):
        raise UnusualModel("caches keys that it does not attend to")
    if [x.shape for x in next_states] != [x.shape for x in states]:
        raise UnusualModel("has a state whose size changes")
    return [logits, *next_states]


@dataclass
class Steps:
    """Runs a model's steps, in graphs if it can."""

    blocks: Blocks
    heads: int
    graphs: GraphCache | None
    watch: Watch
    version: int
    """The watch's, as this call last saw it. Another thread's call may find the model changed."""
    key: Hashable
    """All that the graphs depend on, and `watch` does not cover."""
    stream: torch.cuda.Stream | None
    guard: Guard | None
    """For a call in which the user's code runs between the steps."""

    def run(
        self, inputs: Sequence[Tensor], cache: PreallocatedCache, parts: list[Any], slots: int
    ) -> list[Tensor]:
        in_place = partial(_step, self.blocks, cache, parts, slots)

        def eager() -> list[Tensor]:
            self.check()  # Or a new hook would be called for a step that is then discarded.
            return in_place(*inputs[:3], *map(torch.clone, inputs[3:]))

        def uncapturable_reason() -> str | None:
            self.check()
            copies = *inputs[:3], *map(torch.clone, inputs[3:])
            found = find_uncapturable(partial(in_place, *copies))
            return found and f"the model {found}"

        def replay(graphs: GraphCache) -> list[Tensor]:
            for store in cache.kinds:
                if reason := why_no_kernel(store.tensor, self.heads):
                    raise NotCapturable(f"the decoding kernel cannot run ({reason})")
            if self.guard:
                self.guard.check_addresses()
            return graphs.run(
                self.key,
                self.watch,
                in_place,
                inputs,
                uncapturable_reason,
                checked=True,
                at_once=True,
            )

        if self.watch.version != self.version:
            raise UnusualModel(CHANGED)
        if self.graphs is None:
            results = eager()
        else:
            results = self.graphs.step(partial(replay, self.graphs), eager)
        self.version = self.watch.version
        return results

    def check(self) -> None:
        if self.guard:
            self.guard.check()


class Decoding:
    def __init__(
        self, steps: Steps, dynamic: Any, padding: list[int], last_positions: Tensor, max_slots: int
    ) -> None:
        """`dynamic` holds the prompt, and `padding` counts each row's masked tokens."""
        self._steps = steps
        self._rows, self._batch = len(padding), bucket_for(len(padding))
        self._filled = int(dynamic.get_seq_length())
        self._cache = PreallocatedCache(dynamic, padding, self._batch, max_slots)
        self._parts = recurrent_parts(dynamic.layers)
        self._states = list(map(self._to_bucket, read_states(self._parts)))
        positions = self._to_bucket(last_positions.expand(self._rows, 1).to(self._cache.device))
        self._counters = functional.pad(positions.long(), (0, 0, 0, 1), value=self._filled - 1)
        """Each row's position, and then the cache's length."""
        self._started: tuple[list[Tensor], list[Tensor]] | None = None
        """The results of the step under way, and the inputs that must outlive it."""
        self._is_shown = bool(steps.guard) and hasattr(dynamic, "_is_user_defined")
        """Whether the user's code can reach the cache between steps."""

    def start(self, tokens: Tensor) -> Tensor:
        if self._is_shown:
            self._cache.check()
        if self._started is None:
            places, self._counters = self._cache.advance(self._filled), self._counters + 1
            inputs = [self._to_bucket(tokens.to(places)), self._counters, places, *self._states]
            if stream := self._steps.stream:
                stream.wait_stream(torch.cuda.current_stream(stream.device))
            with torch.cuda.stream(stream) if stream else nullcontext():
                results = self._steps.run(inputs, self._cache, self._parts, self._filled + 1)
            self._started = results, inputs
        return self._started[0][0]

    def finish(self, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens`, which `start` may have been given already."""
        self.start(tokens)
        self._steps.check()
        self._wait()
        assert self._started
        (logits, *self._states), self._started = self._started[0], None
        self._filled += 1
        if self._is_shown:
            self._cache.show(self._filled)
            self._show_states()
        return logits[: self._rows]

    def close(self, cache_is_kept: bool) -> None:
        """A step that was started and never finished leaves no trace."""
        self._wait()
        self._cache.close(self._filled, cache_is_kept)
        self._show_states()

    def _show_states(self) -> None:
        for own, latest in zip(read_states(self._parts), self._states, strict=True):
            own.copy_(latest[: self._rows] if latest.ndim else latest)
            if self._steps.stream:  # Another thread's step must not be given its memory too soon.
                latest.record_stream(torch.cuda.current_stream(latest.device))

    def _wait(self) -> None:
        if stream := self._steps.stream:
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def _to_bucket(self, x: Tensor) -> Tensor:
        if self._rows == self._batch or x.ndim == 0:
            return x
        return functional.pad(x, (0, 0) * (x.ndim - 1) + (0, self._batch - self._rows))
