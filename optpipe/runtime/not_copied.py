from typing import Any


class NotCopied:
    """Becomes None in a deep copy or a pickle: a copy of what was optimized is stock."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
