"""Storage that steps write in place, for what transformers' DynamicCache holds after a prompt."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from optpipe.kernels.attention.decode_attention import locate
from optpipe.runtime.compat import tree_leaves
from optpipe.transforms.decode.causal import UnusualModel

LEAST_ROOM = 256
"""New tokens that a cache has room for, at least. A generous max_new_tokens costs no memory."""
_NO_WINDOW = 2**62
_KNOWN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


def unsupported_in_cache(dynamic: Any) -> str | None:
    for layer in dynamic.layers:
        kind = type(layer)
        if kind.__name__ not in _KNOWN_LAYERS or not kind.__module__.startswith("transformers."):
            return f"the cache has a {kind.__name__}"
        if getattr(layer, "record_past", False):
            return "the cache records its past"
    return None


def has_unused_layers(dynamic: Any) -> bool:
    """After a pass, they are a sign of state in the model's attributes, as in RecurrentGemma."""
    recurrent = [x for x in dynamic.layers if hasattr(x, "conv_states")]
    states = tree_leaves([(x.conv_states, x.recurrent_states) for x in recurrent])
    if recurrent and not any(isinstance(state, Tensor) for state in states):
        return True
    return any(isinstance(x, DynamicLayer) and not x.is_initialized for x in dynamic.layers)


class _Store:
    """One layer's keys and values, of which the layer itself is left with views.

    A sliding window moves along its store. At the end, it is copied to the start of a new one.
    """

    tensor: Tensor
    """[rows, 2, key heads, slots, head size]"""

    def __init__(self, layer: Any, filled: int) -> None:
        if (layer.keys.shape, layer.keys.dtype) != (layer.values.shape, layer.values.dtype):
            raise UnusualModel("caches keys and values of different shapes")
        self.layer = layer
        self.window = layer.sliding_window if layer.is_sliding else _NO_WINDOW
        if layer.keys.shape[2] != min(filled, self.window - 1):
            raise UnusualModel("has a cache whose layers hold different tokens")
        self._shown: Sequence[Tensor] = layer.keys, layer.values
        self.start = self.end = 0
        """The tokens that it has slots for, counted from the text's first."""

    def grow(self, filled: int, max_slots: int) -> None:
        if self.end:
            self.show(filled)
        rows, heads, kept, head_size = self.layer.keys.shape
        room = max(min(kept // 2, self.window - kept), LEAST_ROOM)
        room = min(room, max_slots - filled) if filled < max_slots else room
        store = self.layer.keys.new_empty(rows, 2, heads, kept + room, head_size)
        keys, values = store.narrow(3, 0, kept).unbind(1)
        self._shown = keys.copy_(self.layer.keys), values.copy_(self.layer.values)
        self.layer.keys, self.layer.values = self._shown
        self.tensor, self.start, self.end = store, filled - kept, filled + room

    def view(self, tokens: int) -> Tensor:
        return self.tensor.narrow(3, 0, tokens - self.start)

    def show(self, filled: int) -> None:
        """Bring the layer up to date. Like stock's, it keeps what the next token will see."""
        kept = self.view(filled)[:, :, :, 1 - self.window :]
        self.layer.keys, self.layer.values = self._shown = kept.unbind(1)
        if self.layer.is_sliding:
            self.layer.cumulative_length = filled

    def is_intact(self) -> bool:
        """False once the user's code has cropped the layer, or given it other tensors."""
        return self.layer.keys is self._shown[0] and self.layer.values is self._shown[1]


class PreallocatedCache:
    """The keys and values, and `places`: where the kernel finds each row of each layer."""

    def __init__(self, dynamic: Any, padding: list[int], batch: int, max_slots: int) -> None:
        """`padding` counts each row's masked tokens. The rest of `batch` is unused rows."""
        layers = {n: x for n, x in enumerate(dynamic.layers) if isinstance(x, DynamicLayer)}
        filled = int(dynamic.get_seq_length())
        self.stores = {n: _Store(x, filled) for n, x in layers.items() if x.is_initialized}
        if not self.stores:
            raise UnusualModel("caches no keys")
        self.kinds = list({x.layer.keys.shape[1::2]: x for x in self.stores.values()}.values())
        """One store for each number and size of heads."""
        self.device = self.kinds[0].layer.keys.device
        self._padding, self._batch, self._max_slots = padding, batch, max_slots
        self._slides = any(store.layer.is_sliding for store in self.stores.values())
        self._end = 0

    def advance(self, filled: int) -> Tensor:
        """The places for the token that follows so many."""
        if filled >= self._end:
            self._make_room(filled)
        step = self._lengthen
        if self._slides:
            step = torch.where(self._places[..., 2:] < self._windows, self._lengthen, self._slide)
        self._places: Tensor = self._places + step
        return self._places

    def _make_room(self, filled: int) -> None:
        """Layer by layer, so that the cache never exists twice."""
        shape = max(self.stores) + 1, self._batch
        places, steps = [[[0, 0, 0]] * shape[1]] * shape[0], [[0, 0, _NO_WINDOW]] * shape[0]
        for n, store in self.stores.items():
            if store.end <= filled:
                store.grow(filled, self._max_slots)
            lengths = [min(filled - masked, store.window - 1) for masked in self._padding]
            places[n] = locate(store.view(filled), lengths, self._batch)
            steps[n] = [store.tensor.shape[4] * store.tensor.itemsize, 0, store.window]
        self._end = min(store.end for store in self.stores.values())
        self._places = torch.tensor(places, device=self.device)
        used = len(self._padding)
        self._lengthen = self._places.new_tensor([[0, 0, n < used] for n in range(self._batch)])
        if self._slides:
            self._slide = self._places.new_tensor(steps)[:, None]
            self._windows = self._slide[..., 2:].clone()
            self._slide[..., 2] = 0

    def show(self, filled: int) -> None:
        for store in self.stores.values():
            store.show(filled)

    def check(self) -> None:
        if not all(map(_Store.is_intact, self.stores.values())):
            raise UnusualModel("had its cache changed between two tokens")

    def close(self, filled: int, is_kept: bool) -> None:
        """A cache that the user keeps gets plain tensors of its own, as in stock."""
        self.kinds.clear()
        while self.stores:
            _, store = self.stores.popitem()
            if store.end and store.is_intact():
                store.show(filled)
            if is_kept:
                layer = store.layer
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


def recurrent_parts(layers: Sequence[Any]) -> list[Any]:
    """A copy of each layer that has no keys or values, and shares its states. None if it has none.

    States are what recurrent and convolutional layers carry from token to token, at a fixed size.
    """

    def part_of(layer: Any) -> Any:
        part = LinearAttentionLayer()
        for name in vars(part):
            setattr(part, name, copy.copy(x) if type(x := getattr(layer, name)) is dict else x)
        return part

    return [part_of(x) if isinstance(x, LinearAttentionLayer) else None for x in layers]


def _states_in(parts: Sequence[Any]) -> list[tuple[dict[Any, Any], Any]]:
    used = [vars(part) for part in parts if part and any(part.has_previous_state.values())]
    holders = [x for names in used for x in (names, *names.values()) if type(x) is dict]
    return [(holder, key) for holder in holders for key in holder if torch.is_tensor(holder[key])]


def read_states(parts: Sequence[Any]) -> list[Tensor]:
    return [holder[key] for holder, key in _states_in(parts)]


def with_states(parts: Sequence[Any], states: Sequence[Tensor]) -> list[Any]:
    copies = recurrent_parts(parts)
    for (holder, key), state in zip(_states_in(copies), states, strict=True):
        holder[key] = state
    return copies
