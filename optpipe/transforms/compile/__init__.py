"""Static graphs: tracing a model, compiling it, and keeping the result. `store` needs no torch."""


class NotStatic(Exception):
    """The call must run uncompiled. The message says why, as what the model does."""


class Untraceable(NotStatic):
    """The tracer or the compiler gave up."""
