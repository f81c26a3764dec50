"""Any causal model of transformers: what it is, and what a call may ask of it."""

import inspect
from typing import Any

from torch import nn

from optpipe.runtime.watch import home_of

_PLAIN_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3")
UNREAD_OPTIONS = (
    *("return_dict", "num_items_in_batch", "cache_position", "tokenizer"),
    "logits_to_keep",  # The head reads it, but some models pass it on to their blocks as well.
)
_SIZED_BY_THE_CACHE = ("git", "inkling_text")
"""Each step makes a mask or a bias as long as the text."""
_INNER_OUTPUTS = ("output_attentions", "output_hidden_states")


class UnusualModel(Exception):
    """The model needs the stock loop from here on. The message completes "the model ..."."""


def generates_text(module: nn.Module) -> bool:
    return hasattr(type(module), "_sample") and hasattr(module, "generation_config")


def is_causal_model(module: nn.Module) -> bool:
    forward = type(module).forward
    is_causal = forward.__qualname__.endswith(("ForCausalLM.forward", "LMHeadModel.forward"))
    return is_causal and forward.__module__.startswith("transformers.")


def why_not_our_attention(model: Any) -> str | None:
    """What no call could change, and so is no fallback. It completes "the model ..."."""
    config = model.config.get_text_config()
    if getattr(config, "kv_lora_rank", None):
        return "has latent attention"
    # Many that do not declare it, such as the hybrids, still choose their attention by name.
    takes_positions = "position_ids" in inspect.signature(type(model).forward).parameters
    is_chosen_by_name = model._supports_attention_backend or (
        takes_positions and model._can_set_attn_implementation()
    )
    if not is_chosen_by_name or config.model_type in _SIZED_BY_THE_CACHE:
        return "has no attention that can be replaced"
    return None


def unsupported_in_call(
    config: Any, cache: Any, tokens: int, options: dict[str, Any]
) -> str | None:
    """Why a call that reaches so many tokens needs the stock pass, if it does."""
    from transformers import DynamicCache
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if (kind := config._attn_implementation) not in _PLAIN_ATTENTION:
        return f"the model uses {kind} attention"
    function = ALL_ATTENTION_FUNCTIONS.get(kind)
    if function and not home_of(function).startswith("transformers."):
        return f"{kind} attention was registered anew"
    if getattr(config, "is_causal", True) is False or options.get("is_causal") is False:
        return "the attention is not causal"
    asked = {name: getattr(config, name, None) for name in _INNER_OUTPUTS} | options
    for name, value in asked.items():
        if name not in UNREAD_OPTIONS and value is not None and value is not False:
            return f"the call has {name}"
    if cache is not None and type(cache) is not DynamicCache:
        return f"the cache is a {type(cache).__name__}"
    if cache is not None and cache.offloading:
        return "the cache is offloaded"
    if cache is not None and any(map(_has_uncounted_keys, cache.layers)):
        return "the cache was reset, and kept its old keys (make a new one)"
    if tokens > (chunk := getattr(config, "attention_chunk_size", None) or tokens):
        return f"the text is longer than the attention's chunk of {chunk} tokens"
    return None


def _has_uncounted_keys(layer: Any) -> bool:
    """`reset` fills a sliding layer's with zeros, and stock goes on attending to them."""
    keys = layer.keys if getattr(layer, "is_sliding", False) else None
    return keys is not None and keys.ndim > 1 and keys.shape[-2] > layer.get_seq_length()


def ropes_of(config: Any) -> list[dict[str, Any]]:
    """The rotary settings: one set, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def rope_that_follows_length(config: Any) -> str | None:
    """The kind of rope scaling, if it rewrites the model's tables as the text grows."""
    kinds = (rope.get("rope_type") for rope in ropes_of(config))
    return next((kind for kind in kinds if kind in ("dynamic", "longrope")), None)


def position_table_size(config: Any) -> int | None:
    """The positions that a model such as GPT-2 can look up. Rotary ones have no end."""
    return None if any(ropes_of(config)) else getattr(config, "max_position_embeddings", None)
