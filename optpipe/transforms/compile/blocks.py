"""Running each of a model's repeated blocks through one graph, with its own weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from optpipe.runtime.compat import is_compiled_by_user, is_output_capturing, outputs_being_captured
from optpipe.runtime.override import Conditional, overrides_inside, overrides_of
from optpipe.runtime.probe import unprobed
from optpipe.runtime.target import Target
from optpipe.runtime.watch import Watch
from optpipe.transforms.blocks import Repeats, find_repeats
from optpipe.transforms.compile import BuildOptions, NotStatic, indices, kv_cache
from optpipe.transforms.compile.axes import Axes, ranges_inside
from optpipe.transforms.compile.compiler import Call
from optpipe.transforms.compile.forward import Built, StaticForward
from optpipe.transforms.compile.library import Library
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.compile.store import Key

_CACHE = "<an empty key-value cache>"


@runtime_checkable
class RunsBlocks(Protocol):
    """A fused forward that runs every block through one method, which can then be compiled."""

    def run_block(self, layers: Any, /, *arguments: Any) -> Any: ...


class BlockForward(StaticForward):
    """Blocks that are alike share what any of them builds, since a graph's key holds no weights."""

    watch_class = Watch

    def __init__(
        self,
        block: nn.Module,
        place: int,
        path: str,
        integers: frozenset[tuple[str, str]],
        built: Built,
        target: Target,
        options: BuildOptions,
    ) -> None:
        super().__init__(block, path, target, options)
        self.fallbacks = 0
        self._watch = self.watch_class(block, path)
        self._ranges = ranges_inside(path, target)
        self._built = built
        built.blocks.add(block)
        self._place = place
        self._integers = integers
        """Those in which the blocks differ. They are hidden until a trace is found to use one."""
        self._hidden: list[indices.Place] = []
        self._collected: set[str] = set()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiled_by_user(self.module):  # Dynamo may skip this frame, and enter later ones.
            return self.inner(*args, **kwargs)
        return self.call("forward", self.inner, *args, **kwargs)

    def _describe_model(self) -> ModelState:
        modules = dict(self.module.named_modules())
        self._hidden = [
            (modules[path], name)
            for path, name in sorted(self._integers)
            if path in modules and type(vars(modules[path]).get(name)) is int
        ]
        self._collected = set(_collected_inside(self.module))
        state = self._new_state()
        # No placeholder can notice `type(index)`.
        if self._hidden and "type" in state.global_names:
            self._integers = frozenset()
            return self._describe_model()
        self._variety = self._variety or state.identity
        return state

    def _new_state(self) -> ModelState:
        return ModelState(self.module, self._watch, self._hidden)

    def _current_state(self) -> ModelState:
        try:
            state = super()._current_state()
        except NotStatic:
            self._watch.release()  # Its weights may have been replaced, as torchao does.
            raise
        if self._collected and self._collected & outputs_being_captured():
            raise NotStatic("has inner outputs that transformers is collecting")
        return state

    def _usable_graphs(self) -> None:
        """The whole component is captured, or nothing: one graph a block would crowd the cache."""

    def _fall_back(self, reason: str) -> None:
        self.fallbacks += 1
        super()._fall_back(reason)

    def _attempt(self, entry: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        cache = next(filter(kv_cache.is_dynamic_cache, (*args, *kwargs.values())), None)
        if cache is not None:
            kv_cache.require_empty(cache, self._place)
            args, kwargs = _substitute(args, kwargs, lambda value: value is cache, _CACHE)
        traceable = partial(self._without_index_or_cache, function)
        attempt = partial(super()._attempt, entry, traceable, args, kwargs)
        with unprobed():
            try:
                result, writes = attempt()
            except indices.UsesIndex:
                self._integers, self._state, self._variety = frozenset(), None, None
                result, writes = attempt()
        if cache is not None:
            self._store_writes(cache, writes)
        return result

    def _without_index_or_cache(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Any]]:
        """The block's result and its writes. An index is a number, or a list of which is hidden."""
        writes: list[kv_cache.Write] = []
        if any(map(_is_cache_marker, (*args, *kwargs.values()))):
            args, kwargs = _substitute(args, kwargs, _is_cache_marker, kv_cache.recorder(writes))
        with indices.hidden(self._hidden) as placeholders:
            result = function(*args, **kwargs)
        which = {id(placeholder): [n] for n, placeholder in enumerate(placeholders)}
        return result, [(keys, values, which.get(id(at), at)) for keys, values, at in writes]

    def _store_writes(self, cache: Any, writes: list[Any]) -> None:
        layers = [getattr(*self._hidden[at[0]]) if type(at) is list else at for *_, at in writes]
        if len(set(layers)) < len(layers):
            raise NotStatic("writes twice to one layer of its key-value cache")
        for layer in layers:
            kv_cache.require_empty(cache, layer)
        for (keys, values, _), layer in zip(writes, layers, strict=True):
            cache.update(keys, values, layer)

    def _build(
        self, parts: Key, call: Call, state: ModelState, device: torch.device, axes: Axes
    ) -> Library | NotStatic:
        if self._hidden and self.store is not None:  # An earlier process may have found it used.
            dtypes = [tensor.dtype for tensor in call.tensors]
            if self.store.has(parts | ModelState(self.module, self._watch).key_parts(dtypes)):
                return indices.UsesIndex()
        return super()._build(parts, call, state, device, axes)


def _is_cache_marker(value: object) -> bool:
    return type(value) is str and value == _CACHE


def _substitute(args: Any, kwargs: Any, matches: Callable[[Any], bool], new: Any) -> Any:
    return (
        tuple(new if matches(value) else value for value in args),
        {name: new if matches(value) else value for name, value in kwargs.items()},
    )


def _collected_inside(block: nn.Module) -> Iterator[str]:
    """What transformers' hooks gather from a block's layers. A graph would not hand it over."""
    for module in block.modules():
        for hook in module._forward_hooks.values():
            if module is not block and is_output_capturing(hook):
                yield inspect.getclosurevars(hook).nonlocals["key"]


def plan_blocks(component: nn.Module, path: str) -> tuple[list[Repeats], str]:
    """The component's repeated blocks, and a note for the report. With none, it stays whole."""
    fused = _fused_forward(component)
    if fused is not None and not isinstance(fused, RunsBlocks):
        return [], f"{path} is compiled whole, as its fused forward calls no blocks"
    if repeats := find_repeats(component, path):
        return repeats, f"{path} repeats {', '.join(map(str, repeats))}"
    return [], f"{path} is compiled whole, as it repeats no block"


def install_blocks(
    component: nn.Module,
    kinds: list[Repeats],
    target: Target,
    options: BuildOptions,
    forward: type[BlockForward] = BlockForward,
) -> list[BlockForward]:
    installed = []
    for kind in kinds:
        built, integers = Built(), kind.differing_integers()
        for place, block in kind.blocks:
            installed.append(forward(block, place, kind.path, integers, built, target, options))
            installed[-1].install(target.journal)
    if isinstance(fused := _fused_forward(component), RunsBlocks):
        _compile_run_block(fused, installed, target)
    return installed


def _compile_run_block(fused: RunsBlocks, blocks: list[BlockForward], target: Target) -> None:
    owners = {layer: static for static in blocks for layer in static.module.children()}
    uncompiled = fused.run_block

    def run_block(layers: Any, *arguments: Any) -> Any:
        """A fused forward runs a block's layers itself, and never calls its `forward`."""
        if static := owners.get(layers.attention):
            return static.call("run_block", partial(uncompiled, layers), *arguments)
        target.monitor.fall_back("a block is like no other, or is new (call optimize again)")
        return uncompiled(layers, *arguments)

    target.journal.set(fused, "run_block", run_block)


def blocks_in(component: nn.Module) -> list[BlockForward]:
    return [each for each in overrides_inside(component) if isinstance(each, BlockForward)]


def _fused_forward(component: nn.Module) -> Conditional | None:
    return next((each for each in overrides_of(component) if isinstance(each, Conditional)), None)
