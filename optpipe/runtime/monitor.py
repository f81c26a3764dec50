"""Counts what an optimized pipeline does, reports fallbacks, and makes calls take turns."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import Token
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from optpipe.errors import StrictError

logger = logging.getLogger("optpipe")


@contextmanager
def each_warning_once(
    sources: Sequence[logging.Filterer] = (logger,), earlier: dict[str, float] | None = None
) -> Iterator[None]:
    """For a command that applies a profile or makes a call many times, and would repeat them."""
    said = {} if earlier is None else earlier

    def is_new(record: logging.LogRecord) -> bool:
        # By its time, since each of several handlers asks about the same record.
        return said.setdefault(record.getMessage(), record.created) == record.created

    for source in sources:
        source.addFilter(is_new)
    try:
        yield
    finally:
        for source in sources:
            source.removeFilter(is_new)


class _ThreadState(threading.local):
    warming_up = False  # Not kept by pipeline: a warm-up may reach a model shared with another.
    captures_at_once = False


_this_thread = _ThreadState()


@contextmanager
def capturing_at_once() -> Iterator[None]:
    """For a call that is judged or timed, which must take the path that later ones will."""
    earlier, _this_thread.captures_at_once = _this_thread.captures_at_once, True
    try:
        yield
    finally:
        _this_thread.captures_at_once = earlier


@dataclass
class Stats:
    """What an optimized pipeline has done so far."""

    captures: int = 0
    """CUDA graphs recorded."""
    compiles: int = 0
    """Static graphs built, and Triton kernels built or loaded from Triton's cache."""
    fallbacks: int = 0
    """Times that a call took a slower path than the profile asks for."""
    reasons: dict[str, int] = field(default_factory=dict)
    """The fallbacks, by cause."""
    cache_hits: int = 0
    """Static graphs loaded by `cache_static_model`."""
    cache_misses: int = 0
    """Static graphs that it did not have, and so were built."""


@cache
def _current_observer() -> Any:
    from optpipe.kernels.dispatch import current_observer  # It imports torch.

    return current_observer


class Monitor:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.stats = Stats()
        self.lock = threading.RLock()
        self.notes: dict[str, str] = {}
        """By rule: how the latest call used it."""
        self.causes: dict[str, str] = {}
        """The rules that gave others a reason to fall back, by that reason."""
        self.calls = 0
        """How many have ended."""
        self._warmed_up = False
        self._turns: list[Token[Any]] = []
        self._reasons_this_turn: set[str] = set()
        self._aside: dict[int, tuple[list[Token[Any]], set[str]]] = {}
        """Those two, for each thread whose call has stepped aside."""
        self._is_wanted_alone = False

    def turn(self) -> "Monitor":
        """Hold the pipeline: its scheduler and its graphs' buffers serve one call at a time."""
        return self  # A generator's context would cost each call several microseconds more.

    def __enter__(self) -> None:
        observer = _current_observer()
        if self._aside:
            self._resume()
        self.lock.acquire()
        self._turns.append(observer.set(self))

    def __exit__(self, *exception: object) -> None:
        if self._aside:
            self._resume()
        token = self._turns.pop()
        token.var.reset(token)
        if not self._turns:
            self.calls += 1
            self._reasons_this_turn.clear()
        self.lock.release()

    def step_aside(self) -> None:
        """Inside a long call, let other threads' calls run until this thread's next turn."""
        thread = threading.get_ident()
        if thread not in self._aside and len(self._turns) == 1 and not self._is_wanted_alone:
            self._aside[thread] = self._turns, self._reasons_this_turn
            self._turns, self._reasons_this_turn = [], set()
            self.lock.release()

    def _resume(self) -> None:
        if (thread := threading.get_ident()) in self._aside:
            self.lock.acquire()
            self._turns, self._reasons_this_turn = self._aside.pop(thread)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the pipeline, once other threads' calls have ended. Inside a turn, none could."""
        while True:
            with self.lock:
                others = self._aside.keys() - {threading.get_ident()}
                self._is_wanted_alone = bool(others) and not self._turns
                if not self._is_wanted_alone:
                    yield
                    return
            time.sleep(0.001)

    def forget_latest_call(self) -> None:
        self.notes = {
            r: note for r, note in self.notes.items() if not note.startswith("latest call")
        }

    def count_compile(self) -> None:
        self.stats.compiles += 1

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        _this_thread.warming_up = True
        try:
            yield
        finally:
            _this_thread.warming_up = False
        self._warmed_up = True

    def forget_warm_up(self) -> None:
        """Its graphs are gone, so `strict` must let calls capture them again."""
        self._warmed_up = False

    def is_warming_up(self) -> bool:
        return _this_thread.warming_up

    def is_warm(self) -> bool:
        return self._warmed_up and not self.is_warming_up()

    def must_be_warm(self) -> bool:
        return self.strict and self.is_warm()

    def may_defer_capture(self) -> bool:
        return not (self.is_warming_up() or _this_thread.captures_at_once or self.must_be_warm())

    def before_capture(self) -> None:
        if self.must_be_warm():
            raise StrictError(
                "This call needs a new CUDA graph, which strict=True forbids after warmup(). "
                "Call warmup() with its batch size, step count and guidance (above 1 or not), "
                "and again whenever weights move or the scheduler changes."
            )

    def before_build(self) -> None:
        if self.must_be_warm():
            raise StrictError(
                "This call needs a new compilation, which strict=True forbids after warmup(). "
                "Call warmup() with arguments like these, or widen the profile's shapes."
            )

    def fall_back(self, reason: str) -> None:
        """Count a fallback once a call, and log it the first time."""
        if rule := next((rule for why, rule in self.causes.items() if reason.endswith(why)), None):
            reason += f" (from the rule {rule})"
        with self.turn():
            if reason in self._reasons_this_turn:
                return
            self._reasons_this_turn.add(reason)
            self.stats.fallbacks += 1
            self.stats.reasons[reason] = self.stats.reasons.get(reason, 0) + 1
            if self.strict:
                raise StrictError(f"strict=True, and this call needs a slower path: {reason}.")
            if self.stats.reasons[reason] == 1:
                logger.warning("optpipe took a slower path: %s.", reason)
