"""Making transformers' own `generate` loop decode through `Decoding`.

The loop stays transformers', so sampling, streamers and outputs keep their meaning. It gets one
more stopping criterion, which never stops it but starts each step, and the model's forward pass
then collects that step.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.override import Override
from optpipe.runtime.probe import fingerprint
from optpipe.runtime.target import override_methods
from optpipe.runtime.watch import Watch, is_hooked
from optpipe.transforms.cuda_graphs.graphs import GraphCache
from optpipe.transforms.decode.blocks import Blocks
from optpipe.transforms.decode.cache import has_unused_layers, unsupported_in_cache
from optpipe.transforms.decode.cache_keyword import CACHE_KEYWORDS, cache_among, cache_keyword
from optpipe.transforms.decode.causal import (
    UnusualModel,
    position_table_size,
    rope_that_follows_length,
    unsupported_in_call,
)
from optpipe.transforms.decode.decoding import Decoding, Steps
from optpipe.transforms.decode.midway import Guard, runs_users_code
from optpipe.transforms.decode.own_blocks import OwnBlocks
from optpipe.transforms.decode.prefill import Prefills
from optpipe.transforms.decode.turns import TakingTurns
from optpipe.transforms.decode.wrappers import (
    CALL_STATE,
    PROMPT_ARGUMENTS,
    is_only_text,
    step_positions,
    takes_images,
)
from optpipe.transforms.experts.fused import are_experts_fused
from optpipe.transforms.experts.stacked import is_experts
from optpipe.transforms.quantize.layers import build_for_any_rows

_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}
_EXPERTS_SWITCH = "_optimize_model_for_decode"
_LOOP_METHODS = (
    "_sample",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)
_KNOWN_ARGUMENTS = {
    *("attention_mask", "position_ids", "inputs_embeds", *CACHE_KEYWORDS),
    *("use_cache", "streamer"),
}


@dataclass(eq=False)
class _Call(StoppingCriteria):
    """One call of `generate`. As a stopping criterion, it starts each step ahead of the loop."""

    prefill_blocks: Blocks | None
    """With them, the prefill may be a graph."""
    _begin: Callable[[Guard | None], Decoding]
    _watch: Watch | None
    """With one, each step is guarded."""
    _ahead_until: int
    """A text of this length starts no step early."""
    _cache_is_kept: bool
    _monitor: Monitor
    _guard: Guard | None = None
    _decoding: Decoding | None = None
    has_token: bool = False
    _due: Tensor | None = None
    """The tokens that the loop's next pass should have."""
    _is_closed: bool = False

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> bool:
        self.has_token = True
        self._due = input_ids[:, -1:].clone() if self._guard else input_ids[:, -1:]
        if input_ids.shape[1] < self._ahead_until:
            self._attempt(Decoding.start, self._due)
        return False

    def collect(self, tokens: Any) -> Tensor | None:
        """The step's logits, or None if the stock pass must compute them."""
        return self._attempt(self._finish, tokens)

    def _finish(self, decoding: Decoding, tokens: Any) -> Tensor:
        """The user's code may rewrite the token, or make a pass of its own with the cache."""
        due, self._due = self._due, None
        if self._guard and (due is None or tokens is None or not due.equal(tokens.to(due))):
            raise UnusualModel("was given other tokens than its loop chose")
        return decoding.finish(tokens)

    def after_prefill(self) -> None:
        """The guard dates from the prefill's end, as that may join weights again after a cast."""
        if self._watch:
            self._guard = Guard(self._watch)

    def close(self) -> None:
        if self._decoding:
            self._decoding.close(self._cache_is_kept)
        self._decoding, self._is_closed = None, True

    def _attempt(self, act: Callable[[Decoding, Tensor], Tensor], tokens: Tensor) -> Tensor | None:
        if self._is_closed:
            return None
        try:
            self._decoding = self._decoding or self._begin(self._guard)
            return act(self._decoding, tokens)
        except UnusualModel as error:  # The stock loop goes on from the same cache.
            self.close()
            self._monitor.fall_back(f"the model {error}")
            return None


class FastGeneration(Override):
    """Overrides a causal model's forward pass, and its ways of generating."""

    equivalent = True
    module: Any
    graphs: GraphCache | None = None
    """`cuda_graph` sets it."""

    def __init__(
        self,
        model: Any,
        watch: Watch,
        monitor: Monitor,
        family_blocks: Callable[[Any], Blocks | None],
    ) -> None:
        super().__init__(model)
        self._family_blocks = family_blocks
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._watch = watch
        self._prefills = Prefills(watch, monitor)
        self._built_for = 0
        self._monitor = monitor
        self._stock = type(model)
        self._takes_images = takes_images(model)
        self._calls: dict[int, _Call] = {}
        """By the id of their caches. A logits processor may call the model, or even `generate`."""

    @property
    def _config(self) -> Any:
        return self.module.config.get_text_config()

    def install(self, journal: Journal) -> None:
        super().install(journal)
        if self._takes_images:
            journal.set(self._watch, "ignored", frozenset([CALL_STATE]))

        @wraps(self._stock._sample)
        def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._monitor.turn():
                return self._sample(*args, **kwargs)

        others = {name: self._reporting(name, what) for name, what in _OTHER_LOOPS.items()}
        if hasattr(self._stock, _EXPERTS_SWITCH) and any(map(is_experts, self.module.modules())):
            others[_EXPERTS_SWITCH] = lambda model: self._experts_for_steps()
        override_methods(self.module, journal, _sample=sample, **others)
        journal.on_undo(self._close_calls)

    def _experts_for_steps(self) -> AbstractContextManager[Any]:
        """On a GPU, transformers chooses other experts for the steps, by changing the config.

        Another thread's call would see that change, and look for other graphs. Ours need none.
        """
        if are_experts_fused(self.module):
            return nullcontext()
        return getattr(self._stock, _EXPERTS_SWITCH)(self.module)

    def _close_calls(self) -> None:
        """A streamer may undo the profile. The stock pass then needs its cache up to date."""
        for call in self._calls.values():
            call.close()

    def warm_up(self, *args: Any, **kwargs: Any) -> None:
        """Two tokens run all that a longer call does."""
        short = {"max_new_tokens": 2, "min_new_tokens": 2, "max_length": None, "streamer": None}
        self.module.generate(*args, **kwargs | short)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        with self._monitor.turn():
            cache = cache_among(kwargs)
            if (call := self._calls.get(id(cache))) is None:
                return self.inner(*args, **kwargs)
            eager = partial(self.inner, *args, **kwargs)
            if not call.has_token:
                outputs = self._prefill(call.prefill_blocks, kwargs, eager)
                call.after_prefill()
                return outputs
            if (logits := call.collect(kwargs.get("input_ids"))) is None:
                return eager()
            return CausalLMOutputWithPast(logits=logits, **{cache_keyword(): cache})

    def _prefill(
        self, blocks: Blocks | None, arguments: dict[str, Any], eager: Callable[..., Any]
    ) -> Any:
        if self.graphs is None or blocks is None:
            return eager()
        return self._prefills.run(self.graphs, self._graph_key(), blocks, arguments, eager)

    def _graph_key(self) -> Hashable:
        outer, own = self.module.config, self._config
        return self, fingerprint(vars(own)), outer is own or fingerprint(vars(outer))

    def _reporting(self, name: str, what: str) -> Callable[..., Any]:
        @wraps(loop := getattr(self._stock, name))
        def report_and_run(model: Any, input_ids: Tensor, **kwargs: Any) -> Any:
            with self._monitor.turn():
                self._monitor.fall_back(f"{what} decodes the stock way")
                if name == "_beam_search":  # An assistant keeps state of its own between steps.
                    turns = TakingTurns(self._monitor, self._config, cache_among(kwargs))
                    criteria = kwargs["stopping_criteria"]
                    kwargs["stopping_criteria"] = StoppingCriteriaList([turns, *criteria])
                return loop(model, input_ids, **kwargs)

        return report_and_run

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Any:
        def run(*ours: StoppingCriteria) -> Any:
            turns = TakingTurns(self._monitor, self._config, cache_among(arguments))
            criteria = StoppingCriteriaList([*ours, turns, *stopping_criteria])
            fixed = input_ids, logits_processor, criteria, generation_config
            return self._stock._sample(self.module, *fixed, **arguments)

        positions = arguments.get("position_ids")
        if self._takes_images and positions is not None:
            positions = step_positions(positions)
        if positions is None or positions.ndim != 2:
            self._monitor.fall_back("the model does not take one position for each token")
            return run()
        max_length = stopping_criteria.max_length or generation_config.max_length
        new_tokens = max_length - input_ids.shape[1]
        mask, cache = arguments.get("attention_mask"), cache_among(arguments)
        slots = (positions if mask is None else mask).shape[-1] + new_tokens
        blocks = self._family_blocks(self.module) or OwnBlocks(self.module, self._watch)
        if unsupported := blocks.unsupported_reason() or self._unsupported_reason(slots, arguments):
            self._monitor.fall_back(unsupported)
            return run()
        if self._built_for != self._watch.version:
            self._built_for = self._watch.version
            build_for_any_rows(self.module)
        padding = [0] * len(input_ids) if mask is None else (mask == 0).sum(1).tolist()

        def begin(guard: Guard | None) -> Decoding:
            if isinstance(blocks, OwnBlocks) and has_unused_layers(cache):
                raise UnusualModel("keeps more than keys and values between steps")
            # Given a cache of the whole prompt, stock reads it again and masks the newest keys.
            if mask is not None and cache.get_seq_length() > mask.shape[-1]:
                raise UnusualModel("has more tokens in its cache than the attention mask covers")
            return Decoding(self._steps(blocks, guard), cache, padding, positions[:, -1:], slots)

        is_kept = generation_config.return_dict_in_generate or hasattr(cache, "_is_user_defined")
        callbacks = *logits_processor, *stopping_criteria
        watch = self._watch if runs_users_code(arguments.get("streamer"), callbacks) else None
        ahead_until = input_ids.shape[1] + self._steps_ahead(new_tokens, positions)
        is_plain = not generation_config.prefill_chunk_size and (
            not self._takes_images or is_only_text(self.module.config, input_ids, arguments)
        )
        prefill = blocks if is_plain else None
        with closing(_Call(prefill, begin, watch, ahead_until, is_kept, self._monitor)) as call:
            self._calls[id(cache)] = call
            try:
                return run(call)
            finally:
                with self._monitor.turn():
                    del self._calls[id(cache)]

    def _steps(self, blocks: Blocks, guard: Guard | None) -> Steps:
        device = self.module.device
        if device.type == "cuda" and self.graphs is not None and device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        key, stream = self._graph_key(), self._streams.get(device)
        heads = self._config.num_attention_heads
        return Steps(
            blocks, heads, self.graphs, self._watch, self._watch.version, key, stream, guard
        )

    def _steps_ahead(self, new_tokens: int, positions: Tensor) -> int:
        """A step that the loop may never ask for must not read past a table of positions."""
        if (table := position_table_size(self._config)) is None:
            return new_tokens
        return min(new_tokens, table - int(positions.max()))

    def _unsupported_reason(self, slots: int, arguments: dict[str, Any]) -> str | None:
        """Why this call must decode the stock way, if it must."""
        config = self._config
        mask, cache = arguments.get("attention_mask"), cache_among(arguments)
        known = _KNOWN_ARGUMENTS | PROMPT_ARGUMENTS if self._takes_images else _KNOWN_ARGUMENTS
        options = {name: value for name, value in arguments.items() if name not in known}
        if unsupported := unsupported_in_call(config, cache, slots, options):
            return unsupported
        if cache is None or not arguments.get("use_cache"):
            return "use_cache is off"
        if unsupported := unsupported_in_cache(cache):
            return unsupported
        if self.module._compiled_call_impl is not None:
            return "model.compile() is in force"
        if is_hooked(self.module):
            return "the model has a hook"
        if replaced := next(filter(self._is_replaced, _LOOP_METHODS), None):
            return f"the model has its own {replaced}"
        if kind := rope_that_follows_length(config):
            return f"{kind} rope scaling changes with the length"
        if mask is not None and not _is_padded_on_the_left(mask):
            return "the attention mask hides tokens after the first real one (pad on the left)"
        return None

    def _is_replaced(self, method: str) -> bool:
        found = vars(self.module).get(method) or getattr(self._stock, method)
        return not getattr(found, "__module__", "").startswith("transformers.")


def _is_padded_on_the_left(mask: Tensor) -> bool:
    real = (mask != 0).cpu()
    return real.ndim == 2 and bool(real[:, -1].all() and (real[:, 1:] >= real[:, :-1]).all())
