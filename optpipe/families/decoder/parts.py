"""The parts that decoders are composed of. A block is two branches, attention and an MLP:

    h = h + multiplier * after(body(before(h)))

where either norm may be absent. A part names its modules by their paths, and holds none, so the
same parts run on a model and on its replica, and a LoRA that is loaded later is called.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn

from optpipe.kernels import Operations
from optpipe.kernels.attention.prefill_attention import AttentionOptions, as_bias, prefill_attention
from optpipe.kernels.rotary import RotaryOptions
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.decode.blocks import Attend, Heads
from optpipe.transforms.decode.cache_keyword import cache_keyword
from optpipe.transforms.join_linears import project_joined
from optpipe.transforms.parallel.tensor_parallel import Shard

Tables = tuple[Tensor | None, Tensor | None]


def at(module: nn.Module, path: str) -> Any:
    return attrgetter(path)(module)


def project(ops: Operations, layer: Any, x: Tensor) -> Tensor:
    if isinstance(layer, Shard):
        return layer.combine(project(ops, layer.base_layer, x))
    return ops.gemv(x, layer.weight, layer.bias) if is_plain_linear(layer) else layer(x)


@dataclass(frozen=True)
class Projections:
    """Linear layers that read one input: a layer for each result, or one that packs them all."""

    names: tuple[str, ...]
    widths: tuple[int, ...]

    def __call__(self, ops: Operations, module: nn.Module, x: Tensor) -> Sequence[Tensor]:
        if len(self.names) > 1:
            return project_joined(module, self.names, x, ops.gemv)
        return project(ops, at(module, self.names[0]), x).split(list(self.widths), -1)


@dataclass(frozen=True)
class Norm:
    path: str
    eps: float
    rms: bool
    offset: float
    """Added to the weight. Gemma's is 1."""

    def weight(self, parent: nn.Module) -> Tensor:
        return at(parent, self.path).weight

    def of_sum(
        self,
        ops: Operations,
        parent: nn.Module,
        h: Tensor,
        branch: Tensor,
        branch_weight: Tensor | None = None,
        multiplier: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with `branch` added, and its norm."""
        module = at(parent, self.path)
        own = module.weight, module._parameters.get("bias"), self.eps, self.rms
        return ops.add_norm(h, branch, *own, branch_weight, self.offset, multiplier)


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

    def heads(self, ops: Operations, block: nn.Module, x: Tensor, tables: Tables) -> Heads:
        module = at(block, self.path)
        parts = self.qkv(ops, module, x)
        query, key, value = (part.unflatten(-1, (-1, self.head_size)) for part in parts)
        layout = self.rotary.layout if self.rotary else "halves"
        turning = RotaryOptions(layout)
        if self.norms:
            eps, offset = self.norms[0].eps, self.norms[0].offset
            weights = self.norms[0].weight(block), self.norms[1].weight(block)
            turning = RotaryOptions(layout, "rms", eps, *weights, weight_offset=offset)
        sinks = at(module, self.sinks) if self.sinks else None
        options = AttentionOptions(self.window, self.soft_cap, sinks)
        return Heads(query, key, value, *tables, self.scale, options, turning)


@dataclass(frozen=True)
class GatedMlp:
    path: str
    gate_and_up: Projections
    down: str
    gate: str
    """The name of the operation, such as swiglu."""

    def __call__(self, ops: Operations, block: nn.Module, x: Tensor) -> Tensor:
        module = at(block, self.path)
        gated = getattr(ops, self.gate)(*self.gate_and_up(ops, module, x))
        return project(ops, at(module, self.down), gated)


@dataclass(frozen=True)
class OwnMlp:
    """Any other, such as a mixture of experts. It may return its router's scores too."""

    path: str

    def __call__(self, ops: Operations, block: nn.Module, x: Tensor) -> Tensor:
        result = at(block, self.path)(x)
        return result[0] if isinstance(result, tuple) else result


@dataclass(frozen=True)
class Branch:
    before: Norm | None
    after: Norm | None
    multiplier: float


class Stream:
    """The residual stream. A branch is added by the kernel that takes the next norm."""

    def __init__(self, ops: Operations, h: Tensor) -> None:
        self._ops, self._h = ops, h
        self._pending = torch.zeros_like(h)
        self._branch = Branch(None, None, 1.0)
        self._branch_weight: Tensor | None = None

    def add(self, branch: Branch, block: nn.Module, result: Tensor) -> None:
        self._pending, self._branch = result, branch
        self._branch_weight = branch.after.weight(block) if branch.after else None

    def read(self, norm: Norm | None, parent: nn.Module) -> Tensor:
        terms, weight = (self._h, self._pending), self._branch_weight
        after, multiplier = self._branch.after, self._branch.multiplier
        if norm:
            self._h, normed = norm.of_sum(self._ops, parent, *terms, weight, multiplier)
            return normed
        eps, offset = (after.eps, after.offset) if after else (0.0, 0.0)
        self._h = self._ops.gated_add(*terms, None, None, None, weight, eps, offset, multiplier)
        return self._h


@dataclass(frozen=True)
class Block:
    attention: Attention
    mlp: GatedMlp | OwnMlp
    branches: tuple[Branch, Branch]

    def run(
        self,
        ops: Operations,
        block: nn.Module,
        stream: Stream,
        tables: Tables,
        attend: Callable[[Heads], Tensor],
    ) -> None:
        first, second = self.branches
        heads = self.attention.heads(ops, block, stream.read(first.before, block), tables)
        stream.add(first, block, project(ops, at(block, self.attention.output), attend(heads)))
        stream.add(second, block, self.mlp(ops, block, stream.read(second.before, block)))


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

    def run_blocks(
        self, ops: Operations, model: nn.Module, h: Tensor, positions: Tensor, attend: Attend
    ) -> Tensor:
        """From the embeddings to the last hidden state."""
        h = h if self.multiplier == 1 else h * self.multiplier
        rotaries = dict.fromkeys(block.attention.rotary for block in self.blocks)
        tables = {r: r.tables(model, h, positions) if r else (None, None) for r in rotaries}
        stream, modules = Stream(ops, h), at(model, self.stack)
        for number, (block, module) in enumerate(zip(self.blocks, modules, strict=False)):
            block.run(ops, module, stream, tables[block.attention.rotary], partial(attend, number))
        return stream.read(self.norm, model)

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

        def attend(layer: int, heads: Heads) -> Tensor:
            query, key, value, cos, sin, scale, options, turning = heads
            query, key = ops.rotary(query, key, cos, sin, *turning)
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            if cache is not None:
                key, value = cache.update(key, value, layer)
            out = prefill_attention(query, key, value, biases[options.window], scale, options)
            return out.transpose(1, 2).flatten(2)

        hidden = self.run_blocks(ops, model, h, position_ids, attend)
        kept = {cache_keyword(): cache if use_cache else None}
        return self.output_class(last_hidden_state=hidden, **kept)


@dataclass(frozen=True)
class Head:
    path: str
    multiplier: float
    soft_cap: float | None

    def __call__(self, ops: Operations, model: nn.Module, hidden: Tensor) -> Tensor:
        logits = project(ops, at(model, self.path), hidden)
        logits = logits if self.multiplier == 1 else logits * self.multiplier
        return (logits / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else logits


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
