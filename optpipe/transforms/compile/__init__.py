"""Static graphs: tracing a model, compiling it, and keeping the result. `store` needs no torch."""

from typing import Protocol


class BuildOptions(Protocol):
    """What a build reads of the `compile` rule."""

    @property
    def max_builds(self) -> int: ...

    @property
    def dump_graph(self) -> str | None: ...


class NotStatic(Exception):
    """The call must run uncompiled. The message says why, as what the model does."""


class Untraceable(NotStatic):
    """The tracer or the compiler gave up."""
