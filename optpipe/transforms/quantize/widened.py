"""Undo for a quantized layer that a LoRA has widened, as FLUX's Control LoRAs do.

diffusers replaces the layer by a larger one that starts with a copy of its weight, and keeps
another copy to go back to. Both are of the dequantized values.
"""

from typing import Any

import torch
from torch import nn

from optpipe.runtime.weights import is_plain_linear, storing_for
from optpipe.transforms.quantize.layers import QuantizedLayer


def restore_widened(layer: QuantizedLayer, model: nn.Module, path: str) -> None:
    """Put the original weight into those copies. `path` starts with the model's name."""
    path = path.partition(".")[2]
    try:
        successor: Any = model.get_submodule(path)
    except AttributeError:  # The user has removed it.
        return
    successor = getattr(successor, "base_layer", successor)
    if not is_plain_linear(successor):
        return
    dequantized, original = layer.weight, layer.state_dict()["weight"]
    corner = successor.weight.data[: len(original), : original.shape[1]]
    if torch.equal(corner, dequantized.to(corner)):
        with storing_for(corner):
            corner.copy_(original)
    kept, key = getattr(model, "_overwritten_params", {}), f"{path.rpartition('.')[2]}.weight"
    if key in kept and torch.equal(kept[key], dequantized.to(kept[key])):
        kept[key] = original.clone().to(kept[key].device, kept[key].dtype)
