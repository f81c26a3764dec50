"""A step or a prefill on the blocks that a model came with.

transformers lets a model's attention and its masks be chosen by name. A step runs on a twin of the
model that shares its weights and chooses ours. It gets a cache that keeps no keys or values: our
attention stores them itself.
"""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from optpipe.errors import first_line
from optpipe.kernels.attention.prefill_attention import AttentionOptions
from optpipe.runtime.override import find_override, stock_twin
from optpipe.runtime.watch import Watch, unsupported_context
from optpipe.transforms.decode.blocks import Heads, Pass
from optpipe.transforms.decode.cache_keyword import cache_keyword
from optpipe.transforms.decode.causal import UNREAD_OPTIONS, UnusualModel
from optpipe.transforms.experts.fused import FusedPart

_HARMLESS_IN_ATTENTION = ("position_ids", "use_cache", "is_causal", *UNREAD_OPTIONS)
_RECURRENT_MEMBERS = (
    *("layers", "has_previous_state", "increase_count"),
    *("get_conv_state", "update_conv_state", "get_recurrent_state", "update_recurrent_state"),
)
_OUR_ATTENTION = "optpipe_decoding"
_attend: ContextVar[Callable[..., Any]] = ContextVar("attend")


@dataclass(frozen=True, eq=False)
class _Length:
    """A cache's length, which Python may add to but never read: a graph would keep the number."""

    seen: Tensor
    more: int = 0

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int):
            return _Length(self.seen, self.more + other)
        return other + self.seen + self.more

    def _refuse(self, *_: object) -> NoReturn:
        raise UnusualModel("computes with its cache's length in Python")

    __radd__ = __add__
    __bool__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


@dataclass(frozen=True)
class _SlidingMask:
    window: int


class _PassingCache:
    def __init__(self, asked: Pass) -> None:
        self.given: dict[int, tuple[Tensor, Tensor]] = {}
        self._length = _Length(asked.seen)
        self._tokens = asked.tokens.shape[1]
        self._recurrent = Cache(asked.recurrent_parts)

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if layer_idx in self.given:
            raise UnusualModel("caches twice in one layer")
        self.given[layer_idx] = key, value
        return key, value

    def layer_of(self, key: Tensor, value: Tensor) -> int:
        """Not always the latest: Gemma 4's last layers attend with the keys of earlier ones."""
        for layer, given in reversed(self.given.items()):
            if given[0] is key and given[1] is value:
                return layer
        raise UnusualModel("changes keys or values after it caches them")

    def get_query_offset(self, layer_idx: int = 0) -> _Length:
        return self.get_seq_length(layer_idx)

    def get_seq_length(self, layer_idx: int = 0) -> _Length:
        return self._length + self._tokens * (layer_idx in self.given)

    def is_recording_past(self, *_: Any, **__: Any) -> bool:
        return False  # A cache that does never gets here.

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[None, None]:
        return None, None

    def __getattr__(self, name: str) -> Any:
        if name in _RECURRENT_MEMBERS:
            return getattr(self._recurrent, name)
        if name in ("is_sliding", "is_compileable") or name.startswith("_"):
            raise AttributeError(name)
        raise UnusualModel(f"reads its cache's {name}")


class OwnBlocks:
    """Decodes with the blocks that the model came with."""

    def __init__(self, model: Any, watch: Watch) -> None:
        AttentionInterface.register(_OUR_ATTENTION, _attend_for_this_thread)
        AttentionMaskInterface.register(_OUR_ATTENTION, _describe_mask)
        self._watch = watch
        self._model = model

    @cached_property
    def _twin(self) -> nn.Module:
        """Other threads, and other models with this config, must keep their attention."""
        copies: dict[int, Any] = {}
        copy.deepcopy(self._model.config, copies)._attn_implementation = _OUR_ATTENTION

        def twin_of(module: Any) -> Any:
            if find_override(module, FusedPart):  # Experts and routers keep their kernels.
                return module
            children = {n: c if c is None else twin_of(c) for n, c in module._modules.items()}
            twin = stock_twin(module, _modules=children)
            if (config := vars(module).get("config")) is not None:
                vars(twin)["config"] = copies.get(id(config), config)
            return twin

        return twin_of(self._model)

    def unsupported_reason(self) -> str | None:
        return self._watch.refresh().unsupported_in_users_code or unsupported_context()

    def logits(self, asked: Pass) -> Tensor:
        passing = _PassingCache(asked)
        implementation = self._model.config.get_text_config()._attn_implementation

        def attend(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            mask: Any,
            scaling: float | None = None,
            **given: Any,
        ) -> Tensor:
            layer, options = passing.layer_of(key, value), _options(implementation, mask, **given)
            if query.shape[2:] != key.shape[2:]:
                raise UnusualModel("attends to keys that it does not cache")
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            scale = query.shape[3] ** -0.5 if scaling is None else scaling
            out = asked.attend(layer, Heads(query, key, value, None, None, scale, options))
            return out.unflatten(-1, query.shape[2:])

        arguments = {"position_ids": asked.positions, cache_keyword(): passing, "use_cache": True}
        if asked.last is not None:
            arguments["logits_to_keep"] = asked.last
        # No mask reaches our attention, but without one GPT-2 reads the tokens on the host.
        mask = torch.ones_like(asked.tokens)
        token = _attend.set(attend)
        try:
            logits = self._twin(input_ids=asked.tokens, attention_mask=mask, **arguments)[0]
        except (AttributeError, TypeError) as error:  # It took a placeholder for the real thing.
            raise UnusualModel(f"needs a real cache or mask ({first_line(error)})") from error
        finally:
            _attend.reset(token)
        if logits.shape[1] != 1:
            raise UnusualModel("gives the logits of every token")
        return logits


def _options(
    implementation: str,
    mask: Any,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> AttentionOptions:
    """What the model's own implementation of attention would make of these arguments."""
    if not isinstance(mask, _SlidingMask | None):
        raise UnusualModel("attends with a mask of its own")
    for name, given in others.items():
        if name not in _HARMLESS_IN_ATTENTION and (isinstance(given, Tensor) or given):
            raise UnusualModel(f"attends with {name}")
    window = mask.window if mask else None
    if implementation.startswith("flash"):
        window = sliding_window
    if implementation == "sdpa":
        return AttentionOptions(window)
    return AttentionOptions(window, softcap, s_aux)


def _describe_mask(
    local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> _SlidingMask | None:
    if use_vmap:  # The model has added a function of its own to the mask's.
        raise UnusualModel("attends with a mask of its own")
    return _SlidingMask(local_size) if local_size else None


def _attend_for_this_thread(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    return _attend.get()(query, key, value, attention_mask, **given), None
