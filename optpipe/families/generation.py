"""Making transformers' own `generate` loop decode through `Decoding`.

The loop stays transformers', so sampling, streamers and outputs keep their meaning. It gets one
more stopping criterion, which never stops it but starts each step, and the model's forward pass
then collects that step.
"""

from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.modeling_outputs import BaseModelOutputWithPast

from optpipe.errors import InputError
from optpipe.families.decoding import Decoding
from optpipe.families.llama import LeanLlama
from optpipe.runtime.graphs import GraphCache
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override
from optpipe.runtime.target import override_methods
from optpipe.runtime.watch import is_hooked

_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}
_LOOP_METHODS = (
    "_sample",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)
_KNOWN_ARGUMENTS = {
    *("attention_mask", "position_ids", "past_key_values", "inputs_embeds"),
    *("use_cache", "logits_to_keep", "streamer"),
}


def context_of(config: Any) -> int | None:
    """The most tokens that a text may have. None if the rotary scaling follows the length."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if "dynamic" in rope["rope_type"]:
        return None
    if rope["rope_type"] in ("linear", "yarn"):  # Users turn these on without raising the limit.
        trained = rope.get("original_max_position_embeddings", stated)
        return max(stated, int(trained * (rope.get("factor") or 1)))
    return stated


class _StartsSteps(StoppingCriteria):
    def __init__(self, begin: Callable[[], Decoding], max_length: int) -> None:
        self.decoding: Decoding | None = None
        self._begin = begin
        self._max_length = max_length

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> Any:
        if input_ids.shape[1] < self._max_length:
            self.decoding = self.decoding or self._begin()
            self.decoding.start(input_ids[:, -1:])
        return False

    def close(self) -> None:
        if self.decoding:
            self.decoding.close()


class FastGeneration(Override):
    """Overrides the forward pass of `model`'s blocks, and `model`'s ways of generating."""

    equivalent = True
    graphs: GraphCache | None = None
    """`cuda_graph` sets it."""

    def __init__(self, model: Any, lean: LeanLlama) -> None:
        super().__init__(lean.module)
        self.model = model
        self.lean = lean
        self._stock = type(model)
        self._calls: dict[int, _StartsSteps] = {}
        """By the id of their caches. A logits processor may call the model, or even `generate`."""
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def install(self, journal: Journal) -> None:
        super().install(journal)

        def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self.lean.monitor.turn():
                return self._sample(*args, **kwargs)

        others = {name: self._reporting(name, what) for name, what in _OTHER_LOOPS.items()}
        override_methods(self.model, journal, _sample=wraps(self._stock._sample)(sample), **others)

    def warm_up(self, *args: Any, **kwargs: Any) -> None:
        """Two tokens run all that a longer call does."""
        short = {"max_new_tokens": 2, "min_new_tokens": 2, "max_length": None, "streamer": None}
        self.model.generate(*args, **kwargs | short)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            cache = kwargs.get("past_key_values")
            if (call := self._calls.get(id(cache))) and call.decoding:
                hidden: Any = call.decoding.finish(kwargs["input_ids"])
                return BaseModelOutputWithPast(hidden, cache)
        return self.inner(*args, **kwargs)

    def _reporting(self, name: str, what: str) -> Callable[..., Any]:
        @wraps(loop := getattr(self._stock, name))
        def report_and_run(*args: Any, **kwargs: Any) -> Any:
            with self.lean.monitor.turn():
                self.lean.monitor.fall_back(f"{what} decodes the stock way")
                return loop(*args, **kwargs)

        return report_and_run

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Any:
        def run(criteria: Any) -> Any:
            fixed = input_ids, logits_processor, criteria, generation_config
            return self._stock._sample(self.model, *fixed, **arguments)

        max_length = stopping_criteria.max_length or generation_config.max_length
        new_tokens, last_positions = max_length - input_ids.shape[1], arguments["position_ids"]
        last_positions = last_positions[..., -1:]
        self._check_context(int(last_positions.max()) + 1, new_tokens)
        mask, cache = arguments.get("attention_mask"), arguments.get("past_key_values")
        slots = arguments["position_ids"].shape[-1] + new_tokens
        if obstacle := self._obstacle(slots, arguments):
            self.lean.monitor.fall_back(obstacle)
            return run(stopping_criteria)
        padding = [0] * len(input_ids) if mask is None else (mask == 0).sum(1).tolist()

        def begin() -> Decoding:
            stream = self._stream_on(self.module.norm.weight.device)
            return Decoding(self.lean, self.graphs, stream, cache, padding, last_positions, slots)

        with closing(_StartsSteps(begin, max_length)) as call:
            self._calls[id(cache)] = call
            try:
                return run(StoppingCriteriaList([call, *stopping_criteria]))
            finally:
                del self._calls[id(cache)]

    def _stream_on(self, device: torch.device) -> torch.cuda.Stream | None:
        if device.type == "cuda" and self.graphs is not None and device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams.get(device)

    def _check_context(self, prompt: int, new_tokens: int) -> None:
        context = context_of(self.model.config)
        if context is None or prompt + new_tokens <= context:
            return
        room = context - prompt
        fix = f"Set max_new_tokens to {room} or less" if room > 0 else "Shorten the prompt"
        raise InputError(
            f"A prompt of {prompt} tokens and {new_tokens} new ones do not fit the model's context "
            f"of {context} tokens. {fix}."
        )

    def _obstacle(self, slots: int, arguments: dict[str, Any]) -> str | None:
        """Why this call must decode the stock way, if it must."""
        from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

        mask, cache = arguments.get("attention_mask"), arguments.get("past_key_values")
        options = {name: value for name, value in arguments.items() if name not in _KNOWN_ARGUMENTS}
        if obstacle := self.lean.obstacle() or self.lean.call_obstacle(cache, slots, options):
            return obstacle
        if cache is None or not arguments.get("use_cache"):
            return "use_cache is off"
        if not {type(layer) for layer in cache.layers} <= {DynamicLayer, DynamicSlidingWindowLayer}:
            return "the cache has layers of another kind"
        if is_hooked(self.model) or is_hooked(self.module):
            return "the model has a hook"
        if replaced := next(filter(self._is_replaced, _LOOP_METHODS), None):
            return f"the model has its own {replaced}"
        if (kind := self.model.config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
            return f"{kind} rope scaling changes with the length"
        if mask is not None and not _is_padded_on_the_left(mask):
            return "the attention mask hides tokens after the first real one (pad on the left)"
        return None

    def _is_replaced(self, method: str) -> bool:
        found = vars(self.model).get(method) or getattr(self._stock, method)
        return not getattr(found, "__module__", "").startswith("transformers.")


def _is_padded_on_the_left(mask: Tensor) -> bool:
    real = (mask != 0).cpu()
    return real.ndim == 2 and bool(real[:, -1].all() and (real[:, 1:] >= real[:, :-1]).all())
