"""A block's LoRAs, with their names and scales left out of its graph, so that a swap is free."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.transforms.compile.indices import Place

_UNTRACED = ("scaling", "lora_alpha", "kwargs")  # The last holds the layer's own path.


class Adapters:
    def __init__(self, block: nn.Module) -> None:
        layers = [layer for layer in block.modules() if "lora_A" in layer._modules]
        self._scalings: list[dict[str, Any]] = [vars(layer).get("scaling", {}) for layer in layers]
        self.settings: list[Place] = [(m, name) for m in layers for name in _UNTRACED]
        names = dict.fromkeys(name for scaling in self._scalings for name in scaling)
        self.aliases = {name: f"adapter {number}" for number, name in enumerate(names)}

    def scales(self) -> list[Tensor]:
        return [_as_tensor(scale) for scaling in self._scalings for scale in scaling.values()]

    @contextmanager
    def scaled_by(self, scales: list[Tensor]) -> Iterator[None]:
        originals, remaining = [scaling.copy() for scaling in self._scalings], iter(scales)
        try:
            for scaling in self._scalings:
                scaling.update(zip(list(scaling), remaining, strict=False))
            yield
        finally:
            for scaling, original in zip(self._scalings, originals, strict=True):
                scaling.update(original)


def _as_tensor(scale: float | Tensor) -> Tensor:
    """peft's own hot-swapping keeps tensors already."""
    return scale if isinstance(scale, Tensor) else _on_host(scale)


@lru_cache(256)
def _on_host(scale: float) -> Tensor:
    return torch.tensor(scale, dtype=torch.float32, device="cpu")
