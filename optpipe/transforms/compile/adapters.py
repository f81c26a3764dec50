"""A block's LoRAs. Names, scales and idle adapters stay out of its graph, so a swap is free."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.runtime.journal import Journal
from optpipe.runtime.watch import Watch
from optpipe.transforms.compile.indices import Place

_UNTRACED = ("scaling", "lora_alpha", "kwargs")  # The last holds the layer's own path.


class Adapters:
    def __init__(self, block: nn.Module) -> None:
        layers = _lora_layers(block)
        self._scales = [
            (_scaling(m), name) for m in layers for name in _scaling(m) if _uses(m, name)
        ]
        self.settings: list[Place] = [(m, name) for m in layers for name in _UNTRACED]
        names = dict.fromkeys(name for _, name in self._scales)
        self.aliases = {name: f"adapter {number}" for number, name in enumerate(names)}
        self.left_out = {(id(scaling), name) for scaling, name in self._scales}
        self.left_out.update(entry for layer in layers for entry in _idle_entries(layer))

    def scales(self) -> list[Tensor]:
        """peft's own hot-swapping keeps tensors already."""
        scales = [scaling[name] for scaling, name in self._scales]
        return [scale if isinstance(scale, Tensor) else _on_host(scale) for scale in scales]

    @contextmanager
    def scaled_by(self, scales: list[Tensor]) -> Iterator[None]:
        with Journal() as journal:
            for (scaling, name), scale in zip(self._scales, scales, strict=True):
                journal.on_undo(partial(scaling.__setitem__, name, scaling[name]))
                scaling[name] = scale
            yield


def ranks_in(block: nn.Module) -> tuple[int, ...]:
    layers: list[Any] = _lora_layers(block)
    return tuple(rank for layer in layers for name, rank in layer.r.items() if _uses(layer, name))


class WatchButForScales(Watch):
    """A call's LoRA scale is written into each layer before every pass, and taken out after it."""

    def _containers(self) -> Iterator[Any]:
        scalings = {id(_scaling(layer)) for layer in _lora_layers(self.model)}
        return (found for found in super()._containers() if id(found) not in scalings)


def _lora_layers(block: nn.Module) -> list[nn.Module]:
    """peft's. A user's own may have a `lora_A` too, and is a layer like any other."""
    layers = (layer for layer in block.modules() if "lora_A" in layer._modules)
    return [layer for layer in layers if type(layer).__module__.startswith("peft.tuners.lora.")]


def _scaling(layer: nn.Module) -> dict[str, Any]:
    return vars(layer)["scaling"]


def _uses(layer: Any, adapter: str) -> bool:
    return adapter in layer.active_adapters or adapter in layer.merged_adapters


def _idle_entries(layer: nn.Module) -> Iterator[tuple[int, str]]:
    """Those of peft's tables that belong to an adapter that is loaded and not in use."""
    idle = [name for name in _scaling(layer) if not _uses(layer, name)]
    tables = [table for name, table in vars(layer).items() if not name.startswith("_")]
    for child in layer.children():
        if isinstance(child, nn.ModuleDict):
            tables.append(child._modules)
            inner = (part for name in idle if name in child for part in child[name].modules())
            yield from ((id(m._parameters), name) for m in inner for name in m._parameters)
    yield from ((id(table), name) for table in tables if type(table) is dict for name in idle)


@lru_cache(256)
def _on_host(scale: float) -> Tensor:
    return torch.tensor(scale, dtype=torch.float32, device="cpu")
