"""A block's writes to transformers' key-value cache, as results of its graph.

An empty layer of a dynamic cache gives back the keys and values that it is given. So the graph
needs no cache: it returns them, and they are stored afterwards.
"""

import sys
from typing import Any

from torch import Tensor

from optpipe.transforms.compile import NotStatic
from optpipe.transforms.compile.trees import CACHE_MODULE

Write = tuple[Tensor, Tensor, Any]
"""Keys, values, and the layer's index."""


def is_dynamic_cache(value: object) -> bool:
    return type(value) is getattr(sys.modules.get(CACHE_MODULE), "DynamicCache", None)


def require_empty(real: Any, index: int) -> None:
    kinds = sys.modules[CACHE_MODULE]
    plain = kinds.DynamicLayer, kinds.DynamicSlidingWindowLayer
    if real.offloading or any(type(layer) not in plain for layer in real.layers[index : index + 1]):
        raise NotStatic("was given a key-value cache that does more than grow")
    if real.get_seq_length(index):
        raise NotStatic("was given a key-value cache that holds earlier tokens")


def recorder(writes: list[Write]) -> Any:
    """Stands in for an empty cache while a block is traced. It has only `update`."""

    def update(key_states: Tensor, value_states: Tensor, layer_idx: Any, *_: Any, **__: Any) -> Any:
        writes.append((key_states, value_states, layer_idx))
        return key_states, value_states

    def attribute(placeholder: object, name: str) -> Any:
        if name not in ("update", "__class__"):
            raise NotStatic(f"reads its key-value cache ({name})")
        return update if name == "update" else type(placeholder)

    real = sys.modules[CACHE_MODULE].DynamicCache
    return object.__new__(type(real.__name__, (real,), {"__getattribute__": attribute}))
