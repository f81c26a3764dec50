"""The LoRA scale that a call passes, which diffusers applies by changing the layers for a while."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from diffusers.utils import USE_PEFT_BACKEND, scale_lora_layers, unscale_lora_layers
from torch import nn

from optpipe.families.shared.fused import Unsupported


def lora_scale_in(attention_kwargs: dict[str, Any] | None) -> float:
    others = dict(attention_kwargs or {})
    if not isinstance(scale := others.pop("scale", 1.0), int | float):
        raise Unsupported("the LoRA scale is not a number")
    if others:
        raise Unsupported(f"the attention was given {', '.join(others)}")
    return scale


@dataclass(frozen=True)
class WithLoraScale:
    """`function`, under `scale`. Equal ones share a graph.

    diffusers undoes a scale by dividing. That can miss by a bit, which the watch would take for a
    change, so the layers get their old values back, also where `function` does the scaling itself.
    """

    model: nn.Module
    function: Callable[..., Any]
    scale: float = 1.0

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))  # torch 2.11's Dynamo asks before they are set.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (USE_PEFT_BACKEND and hasattr(self.model, "peft_config")):
            return self.function(*args, **kwargs)
        tables = (vars(layer).get("scaling") for layer in self.model.modules())
        before = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        scale_lora_layers(self.model, self.scale)
        try:
            return self.function(*args, **kwargs)
        finally:
            unscale_lora_layers(self.model, self.scale)
            for table, old in before:
                table.update({name: x for name, x in old.items() if math.isclose(x, table[name])})
