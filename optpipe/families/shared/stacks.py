"""Fused blocks: the model's own forward runs, and its blocks' equations use our kernels.

What follows from the prompt and the size is kept from a guidance branch's first pass. Where the GPU
would wait for Python, a pass is a graph instead, in which computing that again costs little.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from inspect import signature
from itertools import pairwise
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from optpipe.families.shared.attention import AttentionLayers
from optpipe.families.shared.blocks import Stream
from optpipe.families.shared.fused import FusedForward, unexpected_types
from optpipe.families.shared.lora import WithLoraScale, lora_scale_in
from optpipe.families.shared.staged import StagedForward
from optpipe.runtime.compat import (
    attention_backend,
    is_compiled_by_user,
    pytree,
    tree_leaves,
    tree_map_only,
    version_of,
)
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override
from optpipe.transforms.cuda_graphs.graphs import Deferred, NotCapturable, is_capturing
from optpipe.transforms.cuda_graphs.host_bound import HostBound, shapes_in

T = TypeVar("T")
Known = dict[Hashable, Any]
Normed = list[tuple[Tensor, Any]]
"""Each stream's tokens, and their first norm in a block."""


class Stack(NamedTuple):
    """A list of blocks."""

    stock: type[nn.Module]
    equations: Callable[..., Any]
    """A method that takes a block, and then what the block's `forward` does."""
    parts: Mapping[str, type]
    """The modules that it computes rather than calls, by their paths in a block."""


@dataclass
class _Pass:
    owner: "FusedBlocks"
    constants: Known
    of_step: Known
    stack: str = ""
    calls: Counter[nn.Module] = field(default_factory=Counter)
    handed_on: tuple[Any, Normed] = field(default_factory=lambda: (None, []))
    """What the next block must be given, and then its first norms."""


_running: ContextVar[_Pass] = ContextVar("fused_blocks")


class FusedBlocks(StagedForward, AttentionLayers):
    rules = (*FusedForward.rules, "hoist_conditioning")
    autotunes = False
    announces_blocks = True
    module: Any
    stacks: ClassVar[Mapping[str, Stack]]
    """By their names in the model."""
    varying: ClassVar[tuple[str, ...]]
    """The arguments of its forward that change from step to step. The first is the latents."""
    constant: ClassVar[tuple[str, ...]] = ()
    """The paths of modules, or of lists of them, whose results do not follow from those."""

    @classmethod
    def stacks_of(cls, model: Any) -> Mapping[str, Stack]:
        return cls.stacks

    @classmethod
    def unsupported_reasons(cls, model: Any) -> Iterator[str]:
        for name, stack in cls.stacks_of(model).items():
            if _parameters(stack.stock.forward) != _parameters(stack.equations)[1:]:
                yield f"this release of diffusers has another {stack.stock.__name__}"
            for block in getattr(model, name) or ():
                if is_compiled_by_user(block):
                    yield "its blocks are under torch.compile"
                yield from unexpected_types((block, stack.stock))
                for path, kind in stack.parts.items():
                    yield from unexpected_types((attrgetter(path)(block), kind))
                yield from cls.unsupported_in_block(block)

    @staticmethod
    def unsupported_in_block(block: Any) -> Iterator[str]:
        """What the types of its `parts` do not show."""
        raise NotImplementedError

    def step(self, given: Mapping[str, Any], lora_scale: float, run: Callable[[Known], Any]) -> Any:
        """`run` makes the pass, with what its blocks find in `of_step`. This is in no graph."""
        return run({})

    @property
    def of_step(self) -> Known:
        return _running.get().of_step

    def once(self, name: Hashable, function: Callable[..., T], *args: Any) -> T:
        """A result that all blocks of the running stack, and all steps, share."""
        this = _running.get()
        if (key := (this.stack, name)) not in this.constants:
            this.constants[key] = function(*args)
        return this.constants[key]

    def normed(self, block: nn.Module, norms: Callable[..., Normed], *tokens: Tensor) -> Normed:
        """`norms(block, *streams)`, which the block before may have handed on."""
        this = _running.get()
        (expected, normed), this.handed_on = this.handed_on, (None, [])
        return (
            normed if expected == _identity(block, tokens) else norms(block, *map(Stream, tokens))
        )

    def hand_on(self, block: nn.Module, norms: Callable[..., Normed], *streams: Stream) -> Any:
        """The streams' tokens. The kernel that adds their branch also norms for the next block."""
        this = _running.get()
        after = self.once("next", lambda: dict(pairwise(getattr(self.module, this.stack)))).get(
            block
        )
        if after is None:
            return [self._settle(stream) for stream in streams]
        normed = norms(after, *streams)
        tokens = [h for h, _ in normed]
        this.handed_on = _identity(after, tokens), normed
        return tokens

    def install(self, journal: Journal) -> None:
        super().install(journal)
        self._host_bound = HostBound(self.watch, self.monitor)
        for name, stack in self.stacks_of(self.module).items():
            for block in getattr(self.module, name) or ():
                _FusedBlock(block, self, name, stack.equations).install(journal)
        for found in (attrgetter(path)(self.module) for path in self.constant):
            for module in found if isinstance(found, nn.ModuleList) else filter(None, [found]):
                _Constant(module, self).install(journal)

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        given = dict(zip(_parameters(type(self.module).forward), args, strict=False)) | kwargs
        scale = lora_scale_in(given.get("attention_kwargs") or given.get("joint_attention_kwargs"))
        return self.step(given, scale, partial(self._fastest, given, args, kwargs))

    def _fastest(self, given: Mapping[str, Any], args: Any, kwargs: Any, of_step: Known) -> Any:
        function, arguments = WithLoraScale(self.module, self._pass), (of_step, args, kwargs)

        def eager() -> Any:
            return function(*arguments, self._constants_for(given))

        if self.graphs is None or is_capturing():
            return eager()
        graphed = partial(self._graphed, function, arguments, eager)
        result, note = self._host_bound.choose(shapes_in(args, kwargs), eager, graphed)
        self.graphs.report(note)
        return result

    def run_stock(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        return FusedForward.run_stock(self, reason, *args, **kwargs)

    def _constants_for(self, given: Mapping[str, Any]) -> Known | None:
        """The constants of this guidance branch so far. None if they may not be kept."""
        others = {name: value for name, value in given.items() if name not in self.varying}
        leaves, structure = pytree.tree_flatten(others)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        settings = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        latents = [getattr(x, "shape", None) for x in tree_leaves(given.get(self.varying[0]))]
        hoisted = self.hoisted_for(tensors, structure, settings, latents)
        return hoisted.once(dict) if hoisted else None

    def _graphed(
        self, function: Callable[..., Any], arguments: Any, eager: Callable[[], Any]
    ) -> tuple[Any, str]:
        assert self.graphs is not None
        arguments = *arguments, None, attention_backend()
        try:
            result = self.graphs.call(function, self.watch, arguments, {}, optional=True)
        except Deferred as reason:
            note = str(reason)
        except NotCapturable as reason:  # No fallback: fused blocks are what was promised.
            note = f"no graph, since {reason}"
        else:
            return result, "step by step"
        return eager(), note

    def _pass(
        self, of_step: Known, args: Any, kwargs: Any, constants: Known | None, *_: object
    ) -> Any:
        """Any further argument only tells one graph from another."""
        token = _running.set(_Pass(self, {} if constants is None else constants, dict(of_step)))
        try:
            return self.inner(*args, **kwargs)
        finally:
            _running.reset(token)


class _Part(Override):
    """Stock, but in a pass of its model. A ControlNet may share it, and a compiler trace it."""

    equivalent = True

    def __init__(self, module: nn.Module, owner: FusedBlocks) -> None:
        super().__init__(module)
        self.owner = owner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        this = None if torch.compiler.is_compiling() else _running.get(None)
        if this is None or this.owner is not self.owner:
            return self.inner(*args, **kwargs)
        return self.in_pass(this, args, kwargs)

    def in_pass(self, this: _Pass, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class _FusedBlock(_Part):
    def __init__(
        self, block: nn.Module, owner: FusedBlocks, stack: str, equations: Callable[..., Any]
    ) -> None:
        super().__init__(block, owner)
        self._stack, self._equations = stack, equations

    def in_pass(self, this: _Pass, args: Any, kwargs: Any) -> Any:
        this.stack = self._stack
        return self._equations(self.owner, self.module, *args, **kwargs)


class _Constant(_Part):
    def in_pass(self, this: _Pass, args: Any, kwargs: Any) -> Any:
        key = self.module, this.calls[self.module]
        this.calls[self.module] += 1
        if key not in this.constants:
            this.constants[key] = self.inner(*args, **kwargs)
        return tree_map_only(Tensor, Tensor.clone, this.constants[key])  # An adapter may add to it.


def _identity(block: nn.Module, tokens: Iterable[Tensor]) -> object:
    return block, [(id(h), version_of(h)) for h in tokens]


@cache
def _parameters(method: Callable[..., Any]) -> list[str]:
    return list(signature(method).parameters)[1:]
