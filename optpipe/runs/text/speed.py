"""How fast a model decodes, and how near that is to what its memory allows."""

from typing import Any

import torch
from torch import nn

from optpipe.measure.memory import stored_bytes
from optpipe.runs.text.inputs import TextInputs


def figures(model: Any, inputs: TextInputs, whole: float, first_token: float) -> dict[str, Any]:
    """From the seconds of a whole call, and of a call for one token."""
    steps, decoding = inputs.max_new_tokens - 1, whole - first_token
    pace = steps / decoding if steps and decoding > 0 else None
    cached = sum(len(row) + inputs.max_new_tokens / 2 for row in inputs.prompt_tokens)
    step_bytes = weight_bytes(model) + round(cached * cache_bytes_per_token(model))
    peak = peak_bandwidth(model.device)
    return {
        "first_token_seconds": first_token,
        "tokens_per_second": pace and pace * inputs.batch,
        "bytes_per_step": step_bytes,
        "bytes_per_second": pace and pace * step_bytes,
        "bandwidth_share": pace and peak and pace * step_bytes / peak,
    }


def weight_bytes(model: nn.Module) -> int:
    """What one step reads. Of a table it reads one row, unless a tied head reads it all."""
    tensors = [
        tensor.to_local() if hasattr(tensor, "to_local") else tensor  # This rank's part.
        for module in model.modules()
        if not isinstance(module, nn.Embedding)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    ]
    return stored_bytes(tensors)


def cache_bytes_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    if not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * config.num_hidden_layers * kv_heads * head_size * model.dtype.itemsize


def peak_bandwidth(device: torch.device) -> float | None:
    """In bytes a second. Only a CUDA device states it."""
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    kilohertz, bits = (getattr(gpu, name, 0) for name in ("memory_clock_rate", "memory_bus_width"))
    return 2 * kilohertz * 1000 * bits / 8 or None  # Two transfers a cycle.
