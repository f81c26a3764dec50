"""Llama, Mistral and Qwen2: RMS norms, rotary attention with grouped kv heads, and SwiGLU."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.families.llama import MODELS
from optpipe.families.shared.fused import FusedForward
from optpipe.kernels.attention.decode_attention import decode_attention
from optpipe.kernels.attention.prefill_attention import AttentionOptions, as_bias, prefill_attention
from optpipe.kernels.rotary import RotaryOptions
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.decode.cache_keyword import CACHE_KEYWORDS, cache_among, cache_keyword
from optpipe.transforms.decode.causal import unsupported_in_call
from optpipe.transforms.join_linears import GATE_AND_UP, PROJ_QKV, project_joined
from optpipe.transforms.parallel.tensor_parallel import Shard

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""From a layer's number, its q, k and v before rotary, and its scale, to [batch, tokens, width]."""
_FORWARD = re.compile(rf"transformers\.models\.\w+\.\w+ (?:{'|'.join(MODELS)})(\w+)\.forward")


def llama_part(module: nn.Module) -> str | None:
    """Such as "MLP" for a LlamaMLP. By name, since importing the classes takes a second."""
    forward = type(module).forward
    found = _FORWARD.fullmatch(f"{forward.__module__} {forward.__qualname__}")
    return found and found[1]


class FusedLlama(FusedForward):
    """Stands for the model without its head, so that logits and losses stay transformers' own."""

    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        parts = [(model, "Model"), (model.norm, "RMSNorm"), (model.rotary_emb, "RotaryEmbedding")]
        for layer in model.layers:
            parts.append((layer, "DecoderLayer"))
            if llama_part(layer) == "DecoderLayer":
                parts += [(layer.self_attn, "Attention"), (layer.mlp, "MLP")]
                parts += [(layer.input_layernorm, "RMSNorm")]
                parts += [(layer.post_attention_layernorm, "RMSNorm")]
        for module, expected in parts:
            if llama_part(module) != expected:
                yield f"found {type(module).__name__} in place of Llama's {expected}"
            elif expected == "MLP" and "SiLU" not in type(module.act_fn).__name__:
                yield f"its activation is {type(module.act_fn).__name__}, not SiLU"
            elif expected == "Attention" and not module.is_causal:
                yield "its attention is not causal"
            elif expected == "Attention" and module.training and module.attention_dropout:
                yield "it is in training mode (call eval())"

    @property
    def layers(self) -> Sequence[Any]:
        model: Any = self.module
        return list(model.layers)[: model.config.num_hidden_layers]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses the stock blocks by itself.
        return (self.inner if torch.compiler.is_compiling() else super().forward)(*args, **kwargs)

    def compute(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Any:
        from transformers import DynamicCache
        from transformers.masking_utils import create_causal_mask
        from transformers.modeling_outputs import BaseModelOutputWithPast

        model: Any = self.module
        cache = cache_among(options) if cache is None else cache
        options = {name: value for name, value in options.items() if name not in CACHE_KEYWORDS}
        given = [x for x in (input_ids, inputs_embeds) if x is not None]
        arguments = input_ids, attention_mask, position_ids, cache, inputs_embeds
        stock = partial(self.inner, *arguments, use_cache=use_cache, **options)
        if len(given) != 1 or given[0].ndim < 2 or isinstance(attention_mask, dict):
            return stock()  # It explains a mistake.
        seen, tokens = 0 if cache is None else cache.get_seq_length(), given[0].shape[1]
        unsupported = unsupported_in_call(model.config, cache, seen + tokens, options)
        if (window := _window_of(model)) and seen + tokens > window:
            unsupported = f"the prompt is longer than the sliding window of {window} tokens"
        if unsupported:
            self.monitor.fall_back(unsupported)
            return stock()

        h = model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        use_cache = model.config.use_cache if use_cache is None else use_cache
        if use_cache and cache is None:
            cache = DynamicCache(config=model.config)
        if position_ids is None:
            position_ids = torch.arange(seen, seen + tokens, device=h.device)[None]
        mask = create_causal_mask(
            config=_for_sdpa(model.config),
            inputs_embeds=h,
            attention_mask=attention_mask,
            position_ids=position_ids,
            **{cache_keyword(): cache},
        )
        bias, angles = as_bias(mask, h.dtype), model.rotary_emb(h, position_ids)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query, key = self.ops.rotary(query, key, *angles, *RotaryOptions("halves"))
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            if cache is not None:
                key, value = cache.update(key, value, layer)
            return prefill_attention(query, key, value, bias, scale).transpose(1, 2).flatten(2)

        output: Any = BaseModelOutputWithPast
        result = output(self.run_blocks(h, attend), cache if use_cache else None)
        as_dict = options.get("return_dict", model.config.return_dict)
        return result.to_tuple() if as_dict is False else result

    def run_blocks(self, h: Tensor, attend: Attend) -> Tensor:
        branch, linear = torch.zeros_like(h), self.ops.gemv
        for number, layer in enumerate(self.layers):
            attention, mlp = layer.self_attn, layer.mlp
            h, x = self._add_norm(h, branch, layer.input_layernorm)
            parts = project_joined(attention, PROJ_QKV, x, linear)
            query, key, value = (part.unflatten(-1, (-1, attention.head_dim)) for part in parts)
            attended = attend(number, query, key, value, attention.scaling)
            branch = self.project(attention.o_proj, attended)
            h, x = self._add_norm(h, branch, layer.post_attention_layernorm)
            gate, up = project_joined(mlp, GATE_AND_UP, x, linear)
            branch = self.project(mlp.down_proj, self.ops.swiglu(gate, up))
        return self._add_norm(h, branch, self.module.norm)[1]

    def project(self, layer: Any, x: Tensor) -> Tensor:
        if isinstance(layer, Shard):
            return layer.combine(self.project(layer.base_layer, x))
        if is_plain_linear(layer):
            return self.ops.gemv(x, layer.weight, layer.bias)
        return layer(x)

    def _add_norm(self, h: Tensor, branch: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
        return self.ops.add_norm(h, branch, norm.weight, None, norm.variance_epsilon, True)

    def decoding_blocks(self, model: Any) -> "LlamaBlocks | None":
        return LlamaBlocks(model, self) if llama_part(model) else None


class LlamaBlocks:
    """Decodes with the fused forward, and rotates inside the attention kernel."""

    def __init__(self, model: Any, fused: FusedLlama) -> None:
        self._model = model
        self._fused = fused

    def unsupported_reason(self) -> str | None:
        return self._fused.unsupported_reason()

    def decode(
        self, tokens: Tensor, positions: Tensor, places: Tensor, caches: Sequence[Tensor]
    ) -> Tensor:
        model = self._model
        h = model.model.embed_tokens(tokens)
        cos, sin = model.model.rotary_emb(h, positions)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            where = caches[layer], places[layer]
            attention = model.model.layers[layer].self_attn
            options = AttentionOptions(getattr(attention, "sliding_window", _window_of(model)))
            return decode_attention(query, key, value, cos, sin, *where, scale, options)

        return self._fused.project(model.lm_head, self._fused.run_blocks(h, attend))


def _window_of(model: Any) -> int | None:
    return getattr(model.config, "sliding_window", None)


def _for_sdpa(config: Any) -> Any:
    """transformers makes a mask in the form that the config's attention takes."""
    if config._attn_implementation != "sdpa":
        config = copy.copy(config)
        config._attn_implementation = "sdpa"
    return config
