"""Models that write into a mapping that they are given, and return it, as SentenceTransformers do.

A graph cannot write to its arguments, so it returns what changed, and that is written afterwards.
"""

from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

from optpipe.transforms.compile import NotStatic


class Filled(NamedTuple):
    place: int
    """Of the mapping, among the positional and then the keyword arguments."""
    written: dict[Any, Any]
    removed: list[Any]


def returning_changes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function's result. If that is one of its mappings, a `Filled`, with the mapping reset."""
    values = [*args, *kwargs.values()]
    mappings = {n: dict(v) for n, v in enumerate(values) if isinstance(v, MutableMapping)}
    result = function(*args, **kwargs)
    for place, before in mappings.items():
        if result is values[place]:
            written = {k: v for k, v in result.items() if k not in before or before[k] is not v}
            removed = [key for key in before if key not in result]
            result.clear()
            result.update(before)
            return Filled(place, written, removed)
    return result


def with_changes_made(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not isinstance(result, Filled):
        return result
    values = [*args, *kwargs.values()]
    mapping = values[result.place]
    if sum(value is mapping for value in values) > 1:  # The graph took them for two.
        raise NotStatic("changes a mapping that it was given twice")
    for key in result.removed:
        del mapping[key]
    mapping.update(result.written)
    return mapping
