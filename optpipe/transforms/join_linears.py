"""Joined projections for any diffusers attention, whatever its processor, and what families name.

Processors call `to_q`, `to_k` and `to_v` one after another. During one call of the attention, the
first of them computes the joined matmul, and the others collect their part of it.
"""

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn
from torch.nn import functional

from optpipe.kernels.matmul.library import linear_into
from optpipe.kernels.quant.fp8_rows import Fp8Rows
from optpipe.kernels.quant.scaled_linear import scaled_linear_into
from optpipe.runtime import weights
from optpipe.runtime.compat import version_of
from optpipe.runtime.hooks import has_offloaded_layers
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override, find_override
from optpipe.runtime.placement import model_hook
from optpipe.runtime.watch import is_from_library, is_patched
from optpipe.transforms.cuda_graphs import cuda
from optpipe.transforms.quantize.layers import QuantizedLinear

Linear = Callable[..., Tensor]
Projection = Callable[[Tensor], Sequence[Tensor]]
QKV = ("to_q", "to_k", "to_v")
ADDED_QKV = ("add_q_proj", "add_k_proj", "add_v_proj")
PROJ_QKV = ("q_proj", "k_proj", "v_proj")
GATE_AND_UP = ("gate_proj", "up_proj")
_CONTEXT = re.compile("context|encoder_hidden|memory|^(cond|text|kv|key|y)$")


def is_diffusers_attention(module: nn.Module) -> bool:
    return isinstance(module, Attention | AttentionModuleMixin)


def joinable_layers(attention: nn.Module) -> list[list[nn.Linear]]:
    """The sets of projections in `attention` that read one input and can share one matrix."""
    if getattr(attention, "fused_projections", False):
        return []
    skipped = int(_attends_elsewhere(attention))
    candidates = (
        (QKV[skipped:], QKV[1:]),
        (ADDED_QKV, ADDED_QKV[1:]),
        (PROJ_QKV[skipped:],),
        (GATE_AND_UP, ("w1", "w3")),
    )
    groups = []
    for alternatives in candidates:
        for names in alternatives:
            layers: list[Any] = [getattr(attention, name, None) for name in names]
            layers = [getattr(layer, "base_layer", layer) for layer in layers]  # Under a LoRA.
            if _can_join(layers):
                groups.append(layers)
                break
    return groups


def _attends_elsewhere(attention: nn.Module) -> bool:
    """Whether k and v may read another input than q. A wrong guess costs time, never a result."""
    if is_diffusers_attention(attention):
        return bool(getattr(attention, "is_cross_attention", False))
    return any(map(_CONTEXT.search, inspect.signature(type(attention).forward).parameters))


def _can_join(layers: Sequence[Any]) -> bool:
    quantized = isinstance(layers[0], QuantizedLinear)
    if set(map(type, layers)) != {type(layers[0]) if quantized else nn.Linear}:
        return False
    matrices = [layer.weight_q if quantized else layer.weight for layer in layers]
    kinds = {(matrix.shape[1:], matrix.dtype, matrix.device) for matrix in matrices}
    return (
        len(kinds) == 1
        and len({getattr(layer.bias, "dtype", None) for layer in layers}) == 1
        and len(set(map(id, matrices))) == len(matrices)
        and all(quantized or type(matrix) is nn.Parameter for matrix in matrices)
        and not matrices[0].is_meta
    )


def _kind_of(
    layer: nn.Module, plain_linear: Linear | None = None
) -> tuple[tuple[str, ...], Linear]:
    """The names of a layer's tensors, and the matmul that takes them."""
    if isinstance(layer, QuantizedLinear):
        return ("weight_q", "scales", "bias"), layer.linear
    return ("weight", "bias"), plain_linear or functional.linear


class JoinedLayers:
    """Linear layers whose weights are consecutive views of one matrix."""

    def __init__(self, layers: Sequence[nn.Linear], model: nn.Module) -> None:
        self.layers = layers
        self.model = model
        self.traced: Sequence[Tensor] | None = None
        """What stands for `views()` while the `compile` rule traces the model."""

    def parameter_sets(self) -> list[list[Tensor]]:
        """For each of `views()`, its parts."""
        names, _ = _kind_of(self.layers[0])
        sets = [[getattr(layer, name) for layer in self.layers] for name in names]
        return [parameters for parameters in sets if all(p is not None for p in parameters)]

    def join(self) -> None:
        for parameters in self.parameter_sets():
            weights.join(parameters)

    def separate(self) -> None:
        for parameters in self.parameter_sets():
            weights.separate(parameters)

    def views(self) -> list[Any] | None:
        """The joined matrix, then any scales and bias; None if the layers cannot be joined now."""
        if len({(type(layer), layer.bias is None) for layer in self.layers}) > 1:
            return None
        views = [weights.joined_view(parameters) for parameters in self.parameter_sets()]
        if any(view is None for view in views):
            # An offloading hook owns the weights' storage, and would undo a join at once.
            if not _can_join(self.layers) or (
                not model_hook(self.model) and has_offloaded_layers(self.model)
            ):
                return None
            self.join()
            return self.views()
        return views

    def projection(self, plain_linear: Linear | None = None) -> Projection | None:
        """One matmul for every layer's output; None if the layers must run on their own."""
        if torch.is_grad_enabled():
            return None
        views = self.traced if torch.compiler.is_compiling() else self.views()
        if views is None:
            return None
        _, linear = _kind_of(self.layers[0], plain_linear)
        widths = [part.shape[0] for part in self.parameter_sets()[0]]
        return lambda x: linear(x, *views).split_with_sizes(widths, -1)


class _CallState(threading.local):
    waiting: dict[nn.Module, tuple[Tensor, int, Tensor]] | None = None
    """By layer: an input, its version, and the output computed for it. None between calls."""


class JoinedAttention(Override):
    equivalent = True

    def __init__(self, attention: nn.Module, model: nn.Module) -> None:
        super().__init__(attention)
        self.groups = [JoinedLayers(layers, model) for layers in joinable_layers(attention)]
        self.call = _CallState()
        self.forwards = Journal()

    def install(self, journal: Journal) -> None:
        journal.on_undo(self.forwards.undo)
        super().install(self.forwards)
        for group in self.groups:
            journal.on_undo(group.separate)
            group.join()
            cuda.release_if_large(group.parameter_sets()[0][0])
            for layer in group.layers:
                _JoinedLayer(layer, group, self.call).install(self.forwards)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.inner(*args, **kwargs)
        # Custom code might change the input between projections, and `_version` would miss it.
        caller = getattr(self.module, "processor", self.module)
        if torch.is_inference_mode_enabled() and not is_from_library(caller):
            return self.inner(*args, **kwargs)
        with self.sharing():
            return self.inner(*args, **kwargs)

    def group_of(self, layers: Sequence[nn.Module]) -> JoinedLayers | None:
        return next((group for group in self.groups if group.layers == layers), None)

    @contextmanager
    def sharing(self) -> Iterator[None]:
        self.call.waiting = {}
        try:
            yield
        finally:
            self.call.waiting = None


@dataclass
class CompileRepeatedBlocks:
    """In place of diffusers' method. Dynamo would compile every block anew for its replaced
    `forward`s, and give up after eight. They do nothing under it, so they are taken out."""

    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for module in self.model.modules():
            while joined := find_override(module, JoinedAttention):
                joined.forwards.undo()
        type(self.model).compile_repeated_blocks(self.model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle gets the stock method."""
        return getattr, (self.model, "compile_repeated_blocks")


class _JoinedLayer(Override):
    equivalent = True

    def __init__(self, layer: nn.Linear, group: JoinedLayers, call: _CallState) -> None:
        super().__init__(layer)
        self.group = group
        self.call = call

    def forward(self, input: Tensor) -> Tensor:
        waiting = None if torch.compiler.is_dynamo_compiling() else self.call.waiting
        if waiting is None:
            return self.inner(input)
        if self.module in waiting:
            source, version, output = waiting.pop(self.module)
            return output if source is input and version == version_of(input) else self.inner(input)
        if is_patched((type(self.module), "forward")) or not (project := self.group.projection()):
            return self.inner(input)
        for layer, output in zip(self.group.layers, project(input), strict=True):
            waiting[layer] = (input, version_of(input), output)
        return waiting.pop(self.module)[-1]


def layers_of(module: nn.Module, names: Sequence[str]) -> list[Any]:
    return [getattr(module, name) for name in names]


def project_qkv(attention: Any, x: Tensor) -> Sequence[Tensor]:
    """Self-attention's q, k and v, for a family that bypasses the processor."""
    return project_joined(attention, QKV, x)


def project_joined(module: nn.Module, names: Sequence[str], x: Tensor) -> Sequence[Tensor]:
    return joined_projection(module, names)(x)


def joined_projection(
    module: nn.Module, names: Sequence[str], plain_linear: Linear | None = None
) -> Projection:
    """Gives the outputs of the named layers, from one matmul if `concat_qkv` has joined them.

    `plain_linear` computes that matmul, unless the layers are quantized. The function holds the
    weights' memory, so it must not outlive a call.
    """
    layers = layers_of(module, names)
    joined = (
        None if torch.compiler.is_dynamo_compiling() else find_override(module, JoinedAttention)
    )
    if joined is None:
        return lambda x: [layer(x) for layer in layers]

    def call_each(x: Tensor) -> Sequence[Tensor]:
        with joined.sharing():  # Adapters wrap the layers, so each must really be called.
            return [layer(x) for layer in layers]

    group = joined.group_of(layers)
    return (group.projection(plain_linear) if group else None) or call_each


def plain_matrix(module: nn.Module, names: Sequence[str]) -> Tensor | None:
    """The named layers' weights as one matrix, if they are that and have no bias."""
    layers = layers_of(module, names)
    if not all(weights.is_plain_linear(layer) and layer.bias is None for layer in layers):
        return None
    return layers[0].weight if len(layers) == 1 else weights.joined_view([x.weight for x in layers])


def project_into(module: nn.Module, names: Sequence[str], x: Any, out: Tensor) -> None:
    """`project_joined`, with the outputs side by side in `out`. A joined matmul writes there."""
    joined = None if torch.compiler.is_compiling() else find_override(module, JoinedAttention)
    group = joined and joined.group_of(layers_of(module, names))
    views = group and group.views()
    if views and isinstance(x, Fp8Rows):
        scaled_linear_into(out, x, *views)
    elif views and views[0].dtype == x.dtype:
        linear_into(out, x, *views)
    else:
        parts = project_joined(module, names, x)
        for place, part in zip(out.chunk(len(parts), -1), parts, strict=True):
            place.copy_(part)
