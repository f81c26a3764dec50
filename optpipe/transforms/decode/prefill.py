"""A short prompt's pass as a graph. Python would take longer to launch it than the GPU to run it.

Prompts are padded on the right to a power of two, which causal attention hides from real tokens.
"""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import LinearAttentionLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from optpipe.errors import OptpipeError, first_line
from optpipe.kernels.attention.prefill_attention import as_bias, prefill_attention
from optpipe.kernels.dispatch import power_of_two_above
from optpipe.kernels.rotary import rotary
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.probe import find_uncapturable
from optpipe.runtime.watch import Watch
from optpipe.transforms.cuda_graphs.graphs import GraphCache, NotCapturable
from optpipe.transforms.decode.blocks import Blocks, Heads, Pass
from optpipe.transforms.decode.cache_keyword import cache_among, cache_keyword
from optpipe.transforms.decode.causal import UnusualModel, position_table_size

LEAST_BUCKET, MAX_TOKENS = 16, 256
"""The most is for the whole batch. A graph keeps a copy of the keys and values that it makes."""
_FILLER = -1  # In a mask, whose 0 is padding on the left.
_MAX_FIRST_ERROR = {2: 0.25, 4: 0.01}
"""By bytes. It looks for a wrong graph: in 16 bits, mere rounding can change a token's experts."""


class Prefills:
    """One model's prefill graphs. The first result of each is compared with the eager pass's."""

    def __init__(self, watch: Watch, monitor: Monitor) -> None:
        self._watch = watch
        self._monitor = monitor
        self._version = 0
        self._agrees: dict[Hashable, bool] = {}

    def run(
        self,
        graphs: GraphCache,
        key: Hashable,
        blocks: Blocks,
        arguments: dict[str, Any],
        eager: Callable[..., Any],
    ) -> Any:
        """Stands for `eager`, the forward pass on these arguments, and fills their cache."""
        cache = cache_among(arguments)
        if self._version != self._watch.version:
            self._version, self._agrees = self._watch.version, {}
        try:
            prompt = _padded(self._watch.model.config, arguments)
            kind = key, prompt.shape
            if self._agrees.get(kind) is False:
                raise NotCapturable("its graph gave other logits")
            function = partial(_prefill, blocks, len(cache.layers))
            veto = partial(_why_no_graph, function, prompt)
            logits, *layers = graphs.run(
                (self, key), self._watch, function, [prompt], veto, checked=True, spare=True
            )
        except NotCapturable as reason:
            self._report(f"eager prefill ({reason})")
            return eager()
        if kind not in self._agrees:
            expected = eager(**{cache_keyword(): copy.deepcopy(cache)}).logits
            self._agrees[kind] = _is_close(logits, expected, layers[0].itemsize)
            if not self._agrees[kind]:
                self._monitor.fall_back("a prefill's graph gave other logits than the model")
                return eager()
        self._report(f"prefill in a graph of {prompt.shape[2]} tokens")
        tokens = arguments["input_ids"].shape[1]
        for number, layer in enumerate(layers):
            cache.update(*layer.narrow(3, 0, tokens).unbind(), number)
        return CausalLMOutputWithPast(logits=logits, **{cache_keyword(): cache})

    def _report(self, note: str) -> None:
        self._monitor.notes["preallocate_cache"] = f"latest call: {note}"


def _padded(config: Any, arguments: dict[str, Any]) -> Tensor:
    """The tokens, the positions and the mask, as [3, batch, bucket]."""
    tokens, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    cache = cache_among(arguments)
    if tokens is None:
        raise NotCapturable("the prompt is embeddings")
    if torch.is_tensor(arguments.get("logits_to_keep")):
        raise NotCapturable("the call chooses its logits")
    if any(isinstance(layer, LinearAttentionLayer) for layer in cache.layers):
        raise NotCapturable("padding would enter the model's recurrent state")
    mask = torch.ones_like(tokens) if mask is None else mask != 0
    if cache.get_seq_length() or mask.shape != tokens.shape:
        raise NotCapturable("the prompt goes on from a cache")
    rows, length = tokens.shape
    bucket = max(power_of_two_above(length), LEAST_BUCKET)
    table = position_table_size(config.get_text_config())
    if rows * bucket > MAX_TOKENS or bucket > (table or bucket):
        raise NotCapturable("the prompts are long")
    positions = arguments["position_ids"]
    if positions.ndim == 3:  # Of a model that takes images. For text, its axes agree.
        positions = positions[0]
    parts = tokens, positions.expand_as(tokens), mask
    prompt = functional.pad(torch.stack([part.long() for part in parts]), (0, bucket - length))
    prompt[2, :, length:] = _FILLER
    return prompt


def _prefill(blocks: Blocks, layers: int, prompt: Tensor) -> list[Tensor]:
    """The logits, and then each layer's keys and values."""
    tokens, positions, mask = prompt.unbind()
    place = torch.arange(tokens.shape[1], device=tokens.device)
    behind = place[:, None] - place
    # Padding sees itself, as a row of scores that are all masked would give NaN.
    visible = ((mask == 1)[:, None, None] & (behind > 0)) | (behind == 0)
    biases: dict[int | None, Tensor | None] = {}
    made: dict[int, Tensor] = {}

    def attend(layer: int, heads: Heads) -> Tensor:
        query, key, value, cos, sin, scale, options, turning = heads
        if cos is not None or turning.query_weight is not None:
            query, key = rotary(query, key, cos, sin, *turning)
        if key.shape != value.shape:
            raise UnusualModel("caches keys and values of different shapes")
        if (window := options.window) not in biases:
            biases[window] = as_bias(visible & (behind < (window or len(place))), query.dtype)
        made[layer] = torch.stack([key.transpose(1, 2), value.transpose(1, 2)])
        query, (key, value) = query.transpose(1, 2), made[layer]
        out = prefill_attention(query, key, value, biases[window], scale, options)
        return out.transpose(1, 2).flatten(2)

    last = (mask[:1] != _FILLER).sum(1) - 1
    logits = blocks.logits(Pass(tokens, positions, attend, place[0], last))
    if list(made) != list(range(layers or len(made))):
        raise UnusualModel("keeps more than keys and values between steps")
    return [logits, *made.values()]


def _why_no_graph(function: Callable[[Tensor], object], prompt: Tensor) -> str | None:
    try:
        found = find_uncapturable(partial(function, prompt))
    except UnusualModel as error:
        found = str(error)
    except (OptpipeError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # If the call is at fault, the eager pass will say so.
        found = f"needs its own cache or mask ({first_line(error)})"
    return found and f"the model {found}"


def _is_close(actual: Tensor, expected: Tensor, itemsize: int) -> bool:
    actual, expected = actual[:, -1].float(), expected[:, -1].float()
    limit = _MAX_FIRST_ERROR[min(itemsize, 4)] * expected.norm()
    return bool(torch.dist(actual, expected) <= limit)
