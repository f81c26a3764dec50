"""The parts that decoders are composed of. A block is two branches, attention and an MLP:

    h = h + multiplier * after(body(before(h)))

where either norm may be absent. A part names its modules by their paths, and holds none, so the
same parts run on a model and on its replica. `bind` looks up the layers and weights, and gives a
function. Without a graph, looking them up for every token would cost more than fusing saves.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from optpipe.kernels import Operations
from optpipe.kernels.attention.prefill_attention import AttentionOptions, as_bias, prefill_attention
from optpipe.kernels.rotary import RotaryOptions
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.decode.blocks import Attend, Heads
from optpipe.transforms.decode.cache_keyword import cache_keyword
from optpipe.transforms.join_linears import Projection, joined_projection
from optpipe.transforms.parallel.tensor_parallel import Shard

Layer = Callable[[Tensor], Tensor]
Tables = tuple[Tensor | None, Tensor | None]


def at(module: nn.Module, path: str) -> Any:
    return attrgetter(path)(module)


def first_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def bind_linear(ops: Operations, layer: Any) -> Layer:
    if isinstance(layer, Shard):
        own = bind_linear(ops, layer.base_layer)
        return lambda x: layer.combine(own(x))
    if not is_plain_linear(layer):
        return layer
    weight, bias = layer.weight, layer.bias
    return lambda x: ops.gemv(x, weight, bias)


@dataclass(frozen=True)
class Projections:
    """Linear layers that read one input: a layer for each result, or one that packs them all."""

    names: tuple[str, ...]
    widths: tuple[int, ...]

    def bind(self, ops: Operations, module: nn.Module) -> Projection:
        if len(self.names) > 1:
            return joined_projection(module, self.names, ops.gemv)
        packed = bind_linear(ops, at(module, self.names[0]))
        return lambda x: packed(x).split_with_sizes(self.widths, -1)


class BoundNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    rms: bool
    offset: float


@dataclass(frozen=True)
class Norm:
    path: str
    eps: float
    rms: bool
    offset: float
    """Added to the weight. Gemma's is 1."""

    def bind(self, parent: nn.Module) -> BoundNorm:
        module = at(parent, self.path)
        bias = module._parameters.get("bias")
        return BoundNorm(module.weight, bias, self.eps, self.rms, self.offset)


@dataclass(frozen=True)
class Rotary:
    path: str
    """Of the module that makes the tables."""
    arguments: tuple[str, ...]
    """What it takes after the positions, such as the type of the layer."""
    layout: Literal["pairs", "halves"]
    repeats: bool
    """Whether its tables hold each angle twice."""

    def tables(self, model: nn.Module, h: Tensor, positions: Tensor) -> Tables:
        cos, sin = at(model, self.path)(h, positions, *self.arguments)
        return self.for_kernel(cos), self.for_kernel(sin)

    def for_kernel(self, table: Tensor) -> Tensor:
        if self.layout == "halves":
            return table if self.repeats else torch.cat([table, table], -1)
        return table.chunk(2, -1)[0].contiguous() if self.repeats else table


@dataclass(frozen=True)
class Attention:
    path: str
    qkv: Projections
    output: str
    head_size: int
    norms: tuple[Norm, ...]
    """Of q and k, or none."""
    rotary: Rotary | None
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: str | None

    def bind(self, ops: Operations, block: nn.Module) -> Callable[..., Tensor]:
        module = at(block, self.path)
        qkv, output = self.qkv.bind(ops, module), bind_linear(ops, at(block, self.output))
        turning = RotaryOptions(self.rotary.layout if self.rotary else "halves")
        if self.norms:
            query, key = (norm.bind(block) for norm in self.norms)
            weights = query.eps, query.weight, key.weight
            turning = RotaryOptions(turning.layout, "rms", *weights, weight_offset=query.offset)
        sinks = at(module, self.sinks) if self.sinks else None
        options = AttentionOptions(self.window, self.soft_cap, sinks)

        def run(x: Tensor, tables: Tables, attend: Callable[[Heads], Tensor]) -> Tensor:
            shape = *x.shape[:2], -1, self.head_size
            query, key, value = [part.view(shape) for part in qkv(x)]
            return output(attend(Heads(query, key, value, *tables, self.scale, options, turning)))

        return run


@dataclass(frozen=True)
class GatedMlp:
    path: str
    gate_and_up: Projections
    down: str
    gate: str
    """The name of the operation, such as swiglu."""

    def bind(self, ops: Operations, block: nn.Module) -> Layer:
        module, gate = at(block, self.path), getattr(ops, self.gate)
        up, down = self.gate_and_up.bind(ops, module), bind_linear(ops, at(module, self.down))
        return lambda x: down(gate(*up(x)))


@dataclass(frozen=True)
class OwnMlp:
    """Any other, such as a mixture of experts. It may return its router's scores too."""

    path: str

    def bind(self, ops: Operations, block: nn.Module) -> Layer:
        module = at(block, self.path)
        return lambda x: first_of(module(x))


class Stream:
    """The residual stream. A branch is added by the kernel that takes the next norm."""

    def __init__(self, ops: Operations, h: Tensor) -> None:
        self._ops, self._h = ops, h
        self.add(torch.zeros_like(h), None, 1.0)

    def add(self, result: Tensor, after: BoundNorm | None, multiplier: float) -> None:
        self._pending = result, after, multiplier

    def read(self, norm: BoundNorm | None) -> Tensor:
        result, after, multiplier = self._pending
        own = after.weight if after else None
        if norm:
            weight, bias, eps, rms, offset = norm
            settings = weight, bias, eps, rms, own, offset, multiplier
            self._h, normed = self._ops.add_norm(self._h, result, *settings)
            return normed
        eps, offset = (after.eps, after.offset) if after else (0.0, 0.0)
        ungated = self._h, result, None, None, None
        self._h = self._ops.gated_add(*ungated, own, eps, offset, multiplier)
        return self._h


@dataclass(frozen=True)
class Block:
    attention: Attention
    mlp: GatedMlp | OwnMlp
    norms: tuple[Norm | None, ...]
    """Before and after the attention, and before and after the MLP."""
    multiplier: float

    def bind(self, ops: Operations, block: nn.Module) -> Callable[..., None]:
        attention, mlp = self.attention.bind(ops, block), self.mlp.bind(ops, block)
        norms = (norm.bind(block) if norm else None for norm in self.norms)
        before, after, before_mlp, after_mlp = norms

        def run(stream: Stream, tables: Tables, attend: Callable[[Heads], Tensor]) -> None:
            stream.add(attention(stream.read(before), tables, attend), after, self.multiplier)
            stream.add(mlp(stream.read(before_mlp)), after_mlp, self.multiplier)

        return run


@dataclass(frozen=True)
class Decoder:
    """A model without its head."""

    embedding: str
    multiplier: float
    """Of the embeddings."""
    stack: str
    blocks: tuple[Block, ...]
    norm: Norm
    output_class: type

    def bind(self, ops: Operations, model: nn.Module) -> Callable[[Tensor, Tensor, Attend], Tensor]:
        """From the embeddings and their positions to the last hidden state."""
        pairs = zip(self.blocks, at(model, self.stack), strict=False)
        blocks = [(block.bind(ops, module), block.attention.rotary) for block, module in pairs]
        rotaries, norm = dict.fromkeys(rotary for _, rotary in blocks), self.norm.bind(model)

        def run(h: Tensor, positions: Tensor, attend: Attend) -> Tensor:
            h = h if self.multiplier == 1 else h * self.multiplier
            tables = {r: r.tables(model, h, positions) if r else (None, None) for r in rotaries}
            stream = Stream(ops, h)
            for number, (block, rotary) in enumerate(blocks):
                block(stream, tables[rotary], partial(attend, number))
            return stream.read(norm)

        return run

    def forward(
        self,
        ops: Operations,
        model: Any,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
    ) -> Any:
        """The stock forward pass, on transformers' own masks and cache."""
        from transformers import DynamicCache

        h = at(model, self.embedding)(input_ids) if inputs_embeds is None else inputs_embeds
        use_cache = model.config.use_cache if use_cache is None else use_cache
        if use_cache and cache is None:
            cache = DynamicCache(config=model.config)
        if position_ids is None:
            seen = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(seen, seen + h.shape[1], device=h.device)[None]
        windows = {block.attention.window for block in self.blocks}
        masked = h, attention_mask, position_ids, cache
        biases = {window: _bias(model.config, window, *masked) for window in windows}
        is_eager = model.config._attn_implementation == "eager"
        padding = {w: _sees_no_key(b) for w, b in biases.items() if is_eager and b is not None}

        def attend(layer: int, heads: Heads) -> Tensor:
            query, key, value, cos, sin, scale, options, turning = heads
            query, key = ops.rotary(query, key, cos, sin, *turning)
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            if cache is not None:
                key, value = cache.update(key, value, layer)
            out = prefill_attention(query, key, value, biases[options.window], scale, options)
            if options.window in padding and options.sinks is None:
                out = _with_eager_padding(out, value, padding[options.window])
            return out.transpose(1, 2).flatten(2)

        hidden = self.bind(ops, model)(h, position_ids, attend)
        kept = {cache_keyword(): cache if use_cache else None}
        return self.output_class(last_hidden_state=hidden, **kept)


@dataclass(frozen=True)
class Head:
    path: str
    multiplier: float
    soft_cap: float | None

    def __call__(self, ops: Operations, model: nn.Module, hidden: Tensor) -> Tensor:
        logits = bind_linear(ops, at(model, self.path))(hidden)
        logits = logits if self.multiplier == 1 else logits * self.multiplier
        return (logits / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else logits


def _sees_no_key(bias: Tensor) -> Tensor:
    return bias.amax(-1, keepdim=True).isneginf()


def _with_eager_padding(out: Tensor, value: Tensor, is_padding: Tensor) -> Tensor:
    """Under eager's finite mask, padding attends to all keys alike. A loss reads its logits."""
    mean = value.mean(2, keepdim=True).repeat_interleave(out.shape[1] // value.shape[1], 1)
    return torch.where(is_padding, mean, out)


def _bias(
    config: Any, window: int | None, h: Tensor, mask: Any, positions: Tensor, cache: Any
) -> Tensor | None:
    from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

    if isinstance(mask, dict):  # A model that takes images makes the masks for its language model.
        mask = mask["sliding_attention" if window else "full_attention"]
    if config._attn_implementation != "sdpa":  # A mask comes in the form that the attention takes.
        config = copy.copy(config)
        config._attn_implementation = "sdpa"
    create = create_sliding_window_causal_mask if window else create_causal_mask
    given = {"attention_mask": mask, "position_ids": positions, cache_keyword(): cache}
    return as_bias(create(config=config, inputs_embeds=h, **given), h.dtype)
