"""Language models with seeded weights, for timing without a download."""

import zlib
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from optpipe.families.declaration import import_class
from optpipe.families.registry import find_preset
from optpipe.loading.quantizing import Quantizer
from optpipe.loading.sharded import own_part

_GAINS = {"lm_head": 2.0}
"""These spread the logits as training does, so that `diff` can tell a wrong kernel from a right."""


def config(name: str, layers: int | None = None) -> Any:
    """No token ends the text, so every call generates as many as it asks for."""
    family, preset = find_preset(name)
    config_class = import_class(family.classes[0]).config_class
    return config_class(**preset.shortened(layers), eos_token_id=None, name_or_path=name)


def fill(empty: Any, device: torch.device, quantizer: Quantizer) -> Any:
    """Give a model on the meta device its weights. All dtypes round the same values."""
    home = quantizer.options.home
    # Host memory that is never written is never used.
    model = empty.to_empty(device="cpu" if quantizer.planned else home)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(home)
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.fill_(1)
            continue
        # A matmul keeps its input's scale, so the residual stream grows as the root of the depth.
        layer = key.split(".")[-2]
        deviation = 1 if layer == "embed_tokens" else parameter.shape[-1] ** -0.5
        bound = 3**0.5 * deviation * _GAINS.get(layer, 1)
        generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode()))
        values = torch.empty(parameter.shape, dtype=torch.float32, device=device)
        values.uniform_(-bound, bound, generator=generator)
        if key in quantizer.planned:
            quantizer.take(key, values.to(parameter.dtype))
        else:
            parameter.data.copy_(own_part(values, parameter))
    quantizer.finish(model)
    return (model.to(home) if quantizer.planned else model).eval()


def placeholder_tokenizer(size: int) -> Any:
    """It reads one token for each byte of UTF-8, and writes the other tokens as their numbers."""
    names = [f"<0x{n:02X}>" if n < 256 else f" #{n}" for n in range(size)]
    bytewise = Tokenizer(
        models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True)
    )
    bytewise.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=bytewise)
