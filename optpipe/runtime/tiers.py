"""How far optpipe has taken over each network of a pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from optpipe.runtime.override import overrides_inside
from optpipe.runtime.target import models_in

if TYPE_CHECKING:
    from torch import nn

TIERS = {
    "fused": "The family's forward or blocks, on optpipe's kernels. Nothing is compiled.",
    "static": "The `compile` rule's graphs, for any model that PyTorch can trace.",
    "generic": "The model's own forward, around blocks that `compile_blocks` compiles once.",
    "stock": "The model's own code calls every layer, though some may be joined or quantized.",
}
"""A network has the first that fits."""


def tiers_in(pipeline: Any) -> dict[str, str]:
    return {name: tier_of(model) for name, model in sorted(models_in(pipeline).items())}


def tier_of(model: nn.Module) -> str:
    found = {override.tier for override in overrides_inside(model)}
    return next((tier for tier in TIERS if tier in found), "stock")
