"""The generic tier's blocks: compiled for any size, kept on disk, and checked against eager."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from statistics import mode
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from optpipe.runtime.compat import attention_backend, pytree, tree_leaves
from optpipe.runtime.monitor import logger
from optpipe.runtime.probe import state_of_arguments
from optpipe.runtime.shapes import MAX_SIZE
from optpipe.transforms.compile import NotStatic
from optpipe.transforms.compile.adapters import Adapters, WatchButForScales, ranks_in
from optpipe.transforms.compile.axes import Axes
from optpipe.transforms.compile.blocks import BlockForward
from optpipe.transforms.compile.compiler import Call
from optpipe.transforms.compile.forward import Choice
from optpipe.transforms.compile.library import Library
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.compile.store import Key
from optpipe.transforms.compile.wrapper import compile_wrapper
from optpipe.transforms.cuda_graphs.blocks import BlockGraphs
from optpipe.transforms.cuda_graphs.graphs import is_capturing
from optpipe.transforms.quantize.attention import without_fp8_attention

_MANY_RANKS = "has a LoRA whose ranks differ between too many blocks to build each"
_device_copies = WeakIdKeyDictionary()


class _Size(NamedTuple):
    rows: Tensor
    """Empty, with as many rows as the number."""


class _Float(NamedTuple):
    value: Tensor
    """On the host."""


class GenericBlock(BlockForward):
    tier = "generic"
    passes_rule = cache_rule = "compile_blocks"
    backend = staticmethod(compile_wrapper)
    block_graphs: BlockGraphs | None = None
    """Set by `cuda_graph`."""
    advice = "raise max_builds"
    watch_class = WatchButForScales
    _adapters = Adapters(nn.Module())
    _has_many_ranks = False

    def _describe_model(self) -> ModelState:
        self._adapters, self._has_many_ranks = Adapters(self.module), False
        state = super()._describe_model()
        self._variety = None  # Blocks that all differ must not take a build each.
        return state

    def _new_state(self) -> ModelState:
        adapters = self._adapters
        hidden = [*self._hidden, *adapters.settings]
        return ModelState(self.module, self._watch, hidden, adapters.aliases, adapters.left_out)

    def _attempt(self, entry: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Sizes, floats and LoRA scales become tensors, or each value would be a build."""
        device = next(iter(self._current_state().devices))
        if self._has_many_ranks:
            raise NotStatic(_MANY_RANKS)
        if (constants := self._built.constants) is None:  # Most never change, and may be tested.
            floats = {leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is float}
            constants = self._built.constants = floats

        def as_input(leaf: Any) -> Any:
            if type(leaf) is int and 1 < leaf <= MAX_SIZE:
                return _Size(torch.empty(leaf, 0, device=device))
            if type(leaf) is float and leaf not in constants:
                return _Float(torch.tensor(leaf, dtype=torch.float64, device="cpu"))
            is_misplaced = isinstance(leaf, Tensor) and leaf.is_cpu and leaf.ndim
            return _on_device(device, leaf) if is_misplaced and device.type != "cpu" else leaf

        arguments = *pytree.tree_map(as_input, (args, kwargs)), self._adapters.scales()
        traceable = partial(self._with_numbers, function)
        return super()._attempt(entry, traceable, (*arguments, attention_backend()), {})

    def _with_numbers(
        self, function: Callable[..., Any], args: Any, kwargs: Any, scales: list[Tensor], _: object
    ) -> Any:
        """The last argument only tells one graph from another."""
        args, kwargs = pytree.tree_map(
            _as_number, (args, kwargs), is_leaf=lambda node: type(node) in (_Size, _Float)
        )
        before = state_of_arguments(args, kwargs)
        with self._adapters.scaled_by(scales):
            result = function(*args, **kwargs)
        if state_of_arguments(args, kwargs) != before:  # It has written to our copy.
            raise NotStatic("changes its arguments")
        return result

    def _placed(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        """A scalar stays on the host, where the wrapper reads it without waiting for the GPU."""
        return [tensor.contiguous() for tensor in tensors]

    def _execute(self, choice: Choice, tensors: list[Tensor], graphs: object) -> list[Tensor]:
        library, state = choice.library, choice.state

        def run(inputs: list[Tensor]) -> list[Tensor]:
            return library.run(inputs + state.weights.read())

        if self.block_graphs is None or not self.block_graphs.is_active or state.is_mixed:
            return run(tensors)
        weights = weakref.ref(state), state.loose_addresses()
        return self.block_graphs.run(library, self, weights, run, tensors)

    def _axes(self, call: Call) -> Axes:
        """Any size may vary, but for a width. Tracing fixes those that the weights decide."""
        layers = (layer for layer in self.module.modules() if isinstance(layer, nn.Linear))
        width = mode([layer.in_features for layer in layers] or [MAX_SIZE])

        def varies(tensor: Tensor, dim: int) -> bool:
            is_feature = dim == tensor.ndim - 1 and tensor.is_floating_point()
            return tensor.shape[dim] > 1 and not (is_feature and tensor.shape[dim] % width == 0)

        shapes = tuple(
            tuple(f"s{n}_{dim}" if varies(t, dim) else size for dim, size in enumerate(t.shape))
            for n, t in enumerate(call.tensors)
        )
        names = (size for shape in shapes for size in shape if isinstance(size, str))
        return Axes(shapes, tuple((name, (2, MAX_SIZE)) for name in names))

    def _build(
        self, parts: Key, call: Call, state: ModelState, device: torch.device, axes: Axes
    ) -> Library | NotStatic:
        """A resized LoRA must not use up the builds, and leave none for the next one."""
        ranks = set(map(ranks_in, self._built.blocks)) if ranks_in(self.module) else ()
        self._has_many_ranks = len(ranks) >= max(self.options.max_builds, 2)
        if self._has_many_ranks:
            raise NotStatic(_MANY_RANKS)
        return super()._build(parts, call, state, device, axes)

    def _say_building(self, axes: Axes, miss: str | None) -> None:
        logger.warning(
            "optpipe is compiling %s, which takes some seconds, once (cache %s).", self.path, miss
        )

    def _warn_of_more_graphs(self) -> None:
        """Each build has said why."""

    def _check_new(self, library: Library, call: Call, state: ModelState) -> None:
        if not self._agrees(library, call, state):
            raise NotStatic("gives other results when it is compiled")

    @without_fp8_attention()
    def _agrees(self, library: Library, call: Call, state: ModelState) -> bool:
        """A block returns its input and a little more, so that little is what is compared."""
        expected = call.make_with(call.tensors)
        return library.agrees(call.tensors + state.weights.read(), expected, call.tensors)


def _as_number(leaf: Any) -> Any:
    if type(leaf) is _Size:
        return leaf.rows.shape[0]
    return leaf.value.item() if type(leaf) is _Float else leaf


def _on_device(device: torch.device, tensor: Tensor) -> Tensor:
    """Some models hand every block a table on the host, which one copy then serves."""
    if tensor.is_inference() or is_capturing():  # A write, or the copy's end, would go unseen.
        return tensor.to(device)
    version, copy = _device_copies.get(tensor, (None, None))
    if version != (tensor._version, device):
        copy = tensor.to(device)
        _device_copies[tensor] = (tensor._version, device), copy
    return copy
