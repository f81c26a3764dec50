"""Deciding, as a denoiser runs, which of its attentions are in fp8.

An attention is checked against 16 bits on its first input, and the verdict then stands. A graph is
recorded only after an eager run, so it holds verdicts and no check.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from optpipe.errors import abridge
from optpipe.kernels.attention import fp8_attention, fp8_heads
from optpipe.runtime.call import PipelineCall, current_call
from optpipe.runtime.compat import is_tracing
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override
from optpipe.runtime.probe import unprobed
from optpipe.runtime.target import Target, timestep_name
from optpipe.runtime.watch import unsupported_context
from optpipe.transforms.cuda_graphs.graphs import graph_variant, is_capturing
from optpipe.transforms.step_cache.clock import clock_of

RULE = "quantize_attention"
COMPARED_TOKENS = 1024

_running: ContextVar[Fp8Attention | None] = ContextVar("fp8_attention", default=None)


class Settings(Protocol):
    @property
    def min_tokens(self) -> int: ...

    @property
    def min_cosine(self) -> float | None: ...

    @property
    def first_steps(self) -> int: ...


class _Place(NamedTuple):
    block: str
    attention: Hashable
    """Which of the block's."""
    octave: int
    """Of the number of tokens. A much larger image is checked afresh."""


def running() -> Fp8Attention | None:
    """That of the denoiser whose pass this is, unless the whole pass is in 16 bits."""
    return None if torch.compiler.is_dynamo_compiling() or is_tracing() else _running.get()


@contextmanager
def without_fp8_attention() -> Iterator[None]:
    """For comparing two forms of a block, whose last bits fp8 would turn into large differences."""
    token = _running.set(None)
    try:
        yield
    finally:
        _running.reset(token)


class Fp8Attention(Override):
    equivalent = True  # For graphs, which `graph_variant` tells of its effect.
    stays_outermost = True

    def __init__(self, path: str, settings: Settings, target: Target) -> None:
        super().__init__(target.models[path])
        self._path, self._settings = path, settings
        self._monitor, self._watch = target.monitor, target.watch(path)
        self._block_of: dict[nn.Module, str] = {}
        self._timestep = timestep_name(self.module) or ""
        self._cosines: dict[_Place, float] = {}
        self._in_fp8: dict[_Place, bool] = {}
        self._seen_in_call, self._seen_version = -1, 0
        self._is_reported = False

    def admit(self, path: str, block: nn.Module, journal: Journal) -> None:
        """Only such blocks may be in fp8."""
        journal.set(self, "_block_of", self._block_of | dict.fromkeys(block.modules(), path))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_tracing():
            return self.inner(*args, **kwargs)
        with self._monitor.turn():
            self._forget_if_changed()
            if unsupported := unsupported_context():
                self._monitor.fall_back(unsupported)
            is_on = not (unsupported or self._is_early(current_call.get(), args, kwargs))
            tokens = _running.set(self if is_on else None), graph_variant.set(is_on)
            try:
                return self.inner(*args, **kwargs)
            finally:
                _running.reset(tokens[0])
                graph_variant.reset(tokens[1])
                if not self._is_reported:
                    self._report()

    def attend(
        self, module: nn.Module, which: int, query: Tensor, key: Tensor, value: Tensor, *rotary: Any
    ) -> Tensor | None:
        """An attention of `module`, a block or a part of one. None if it is to be in 16 bits."""
        block, tokens, least = self._block_of.get(module), query.shape[1], self._settings.min_cosine
        if not block or tokens < self._settings.min_tokens:
            return None
        if not fp8_heads.supports(query, key, value, *rotary):
            return None
        if unsupported := fp8_attention.why_not_on(query.device):
            self._monitor.fall_back(unsupported)
            return None
        place = _Place(block, (module, which), tokens.bit_length())
        if self._misses(place):
            return None
        out = fp8_attention.attention(query, key, value, *rotary)
        if out is not None and least is not None and place not in self._cosines:
            if query.is_cuda and torch.cuda.is_current_stream_capturing():
                return None
            with unprobed():
                exact = fp8_attention.in_16_bits(query, key, value, *rotary)
                self._cosines[place] = cosine_similarity(out, exact)
            out = None if self._misses(place) else out
        if self._in_fp8.get(place) != (out is not None):
            self._in_fp8[place], self._is_reported = out is not None, False
        return out

    def _misses(self, place: _Place) -> bool:
        """NaN does."""
        least = self._settings.min_cosine
        return least is not None and not self._cosines.get(place, least) >= least

    def _forget_if_changed(self) -> None:
        """Such as by a LoRA. The graphs go for the same reason."""
        if self._seen_in_call != self._monitor.calls:
            self._seen_in_call = self._monitor.calls
            if self._seen_version != self._watch.refresh().version:
                self._seen_version, self._cosines, self._in_fp8 = self._watch.version, {}, {}

    def _is_early(self, call: PipelineCall | None, args: Any, kwargs: Any) -> bool:
        if not (self._settings.first_steps and call) or is_capturing():
            return False
        timestep = self.__signature__.bind(*args, **kwargs).arguments.get(self._timestep)
        scheduler = getattr(call.pipeline, "scheduler", None)
        if timestep is None or getattr(scheduler, "timesteps", None) is None:
            self._monitor.fall_back(f"{RULE}'s first_steps cannot count the steps of {self._path}")
            return True
        clock = clock_of(call, self.module, timestep)
        clock.arrive(self, timestep)
        return clock.step < self._settings.first_steps

    def _report(self) -> None:
        used = [place for place, in_fp8 in self._in_fp8.items() if in_fp8]
        missed = list(filter(self._misses, self._in_fp8))
        slower = self._in_fp8.keys() - {*used, *missed}
        parts = [f"{_count(used)} in fp8"] if self._in_fp8 else []
        if cosines := [self._cosines[place] for place in used if place in self._cosines]:
            parts.append(f"least cosine {min(cosines):.4f}")
        if missed:
            blocks = abridge(dict.fromkeys(place.block for place in missed))
            parts.append(f"{_count(missed)} below min_cosine and so in 16 bits ({blocks})")
        if slower:
            parts.append(f"{_count(slower)} faster in 16 bits")
        nothing = f"no unmasked self-attention of {self._settings.min_tokens} tokens or more so far"
        if first := self._settings.first_steps:
            nothing += f" after the first {first} steps"
        prefix, notes = f"{self._path}: ", self._monitor.notes.get(RULE, "").split("; ")
        others = [note for note in notes if note and not note.startswith(prefix)]
        self._monitor.notes[RULE] = "; ".join([*others, prefix + (", ".join(parts) or nothing)])
        self._is_reported = True


def _count(places: Iterable[_Place]) -> int:
    return len({place.attention for place in places})


def cosine_similarity(ours: Tensor, exact: Tensor) -> float:
    """Of [batch, tokens, width], over evenly spaced tokens."""
    step = ours.shape[1] // COMPARED_TOKENS | 1  # Odd, so as not to keep to an image's columns.
    first, second = (x[:, ::step].double().flatten() for x in (ours, exact))
    return functional.cosine_similarity(first, second, dim=0).item()
