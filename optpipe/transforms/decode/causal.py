"""Any causal model of transformers: what a call may ask of it, and a step on its own blocks.

transformers lets a model's attention function be chosen by name. A step runs on a twin of the model
that shares its weights and chooses ours. It gets a cache that keeps nothing: the decoding kernel
stores keys and values itself.
"""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.kernels.attention.decode_attention import decode_attention
from optpipe.runtime.override import find_override
from optpipe.runtime.watch import Watch, unsupported_context
from optpipe.transforms.decode.cache_keyword import cache_keyword
from optpipe.transforms.experts.fused import FusedPart

_PLAIN_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3")
_UNREAD_OPTIONS = ("return_dict", "num_items_in_batch", "cache_position", "tokenizer")
_INNER_OUTPUTS = ("output_attentions", "output_hidden_states")
_HARMLESS_IN_ATTENTION = ("position_ids", "use_cache", "sliding_window", *_UNREAD_OPTIONS)
_OUR_ATTENTION = "optpipe_decoding"
_attend: ContextVar[Callable[..., Any]] = ContextVar("attend")


class UnusualModel(Exception):
    """The model needs the stock loop from here on. The message completes "the model ..."."""


def generates_text(module: nn.Module) -> bool:
    return hasattr(type(module), "_sample") and hasattr(module, "generation_config")


def is_causal_model(module: nn.Module) -> bool:
    forward = type(module).forward
    is_causal = forward.__qualname__.endswith(("ForCausalLM.forward", "LMHeadModel.forward"))
    return is_causal and forward.__module__.startswith("transformers.")


def unsupported_in_call(
    config: Any, cache: Any, tokens: int, options: dict[str, Any]
) -> str | None:
    """Why a call that reaches so many tokens needs the stock pass, if it does."""
    from transformers import DynamicCache

    if (kind := config._attn_implementation) not in _PLAIN_ATTENTION:
        return f"the model uses {kind} attention"
    if getattr(config, "is_causal", True) is False or options.get("is_causal") is False:
        return "the attention is not causal"
    asked = {name: getattr(config, name, None) for name in _INNER_OUTPUTS} | options
    for name, value in asked.items():
        if name not in _UNREAD_OPTIONS and value is not None and value is not False:
            return f"the call has {name}"
    if cache is not None and type(cache) is not DynamicCache:
        return f"the cache is a {type(cache).__name__}"
    if cache is not None and cache.offloading:
        return "the cache is offloaded"
    for holder in (config, *(() if cache is None else cache.layers)):
        if (window := getattr(holder, "sliding_window", None)) and tokens > window:
            return f"the text is longer than the sliding window of {window} tokens"
    return None


def ropes_of(config: Any) -> list[dict[str, Any]]:
    """The rotary settings: one set, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def position_table_size(config: Any) -> int | None:
    """The positions that a model such as GPT-2 can look up. Rotary ones have no end."""
    return None if any(ropes_of(config)) else getattr(config, "max_position_embeddings", None)


class _PassingCache:
    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        self.latest = layer, key, value
        return key, value

    def __getattr__(self, name: str) -> Any:
        if name in ("is_sliding", "is_compileable") or name.startswith("_"):
            raise AttributeError(name)
        raise UnusualModel(f"reads its cache's {name}")


class OwnBlocks:
    """Decodes with the blocks that the model came with."""

    def __init__(self, model: Any, watch: Watch) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_OUR_ATTENTION, _attend_for_this_thread)
        self._watch = watch
        self._model = model

    @cached_property
    def _twin(self) -> nn.Module:
        """Other threads, and other models with this config, must keep their attention."""
        config = copy.deepcopy(self._model.config)
        config._attn_implementation = _OUR_ATTENTION

        def twin_of(module: Any) -> Any:
            if find_override(module, FusedPart):  # Experts and routers keep their kernels.
                return module
            twin = object.__new__(type(module))
            vars(twin).update(vars(module))
            vars(twin).pop("forward", None)  # It is bound to the original.
            if vars(module).get("config") is self._model.config:
                vars(twin)["config"] = config
            children = module._modules.items()
            vars(twin)["_modules"] = {n: c if c is None else twin_of(c) for n, c in children}
            return twin

        return twin_of(self._model)

    def unsupported_reason(self) -> str | None:
        return self._watch.refresh().unsupported_in_users_code or unsupported_context()

    def decode(
        self, tokens: Tensor, positions: Tensor, places: Tensor, caches: Sequence[Tensor]
    ) -> Tensor:
        passing, attended = _PassingCache(), []

        def attend(query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
            layer, *stored = passing.latest
            if stored[0] is not key or stored[1] is not value or query.shape[3] != key.shape[3]:
                raise UnusualModel("changes keys or values after it caches them")
            if layer >= len(caches):
                raise UnusualModel("has layers that cache no keys")
            attended.append(layer)
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            where = caches[layer], places[layer]
            scale = query.shape[3] ** -0.5 if scaling is None else scaling
            out = decode_attention(query, key, value, None, None, *where, scale)
            return out.unflatten(-1, query.shape[2:])

        token = _attend.set(attend)
        try:
            arguments = {"position_ids": positions, cache_keyword(): passing, "use_cache": True}
            # No mask reaches our attention, but without one GPT-2 reads the tokens on the host.
            mask = torch.ones_like(tokens)
            logits = self._twin(input_ids=tokens, attention_mask=mask, **arguments)[0]
        finally:
            _attend.reset(token)
        if attended != list(range(len(caches))):
            raise UnusualModel("does not attend once in each layer")
        return logits


def _attend_for_this_thread(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, given in (options | {"a mask": attention_mask}).items():
        if name not in _HARMLESS_IN_ATTENTION and (isinstance(given, Tensor) or given):
            raise UnusualModel(f"attends with {name}")
    return _attend.get()(query, key, value, scaling), None
