"""How far optpipe has taken over each network of a pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from optpipe.runtime.override import overrides_inside
from optpipe.runtime.target import models_in

if TYPE_CHECKING:
    from torch import nn

_BEST_FIRST = ("fused", "static", "generic")


def tiers_in(pipeline: Any) -> dict[str, str]:
    return {name: tier_of(model) for name, model in sorted(models_in(pipeline).items())}


def tier_of(model: nn.Module) -> str:
    """`stock` covers joined and quantized layers too: the model's own code still calls each."""
    found = {override.tier for override in overrides_inside(model)}
    return next((tier for tier in _BEST_FIRST if tier in found), "stock")
