"""Proving that a block's graph does not depend on its index, by tracing it without one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn

from optpipe.transforms.compile import NotStatic

Place = tuple[nn.Module, str]
"""A module, and the name of an integer attribute."""


class UsesIndex(NotStatic):
    """Blocks with other values there need other graphs."""


def _opaque(used: list[bool]) -> type:
    """A class whose instances can be passed along, and note any other use before they refuse it."""

    def refuse(*_: object, **__: object) -> NoReturn:
        used.append(True)  # The block may catch the error.
        raise UsesIndex("uses its index")

    operations = {name for name in dir(int) if name.startswith("__") and callable(getattr(0, name))}
    operations -= {"__class__", "__init__", "__init_subclass__", "__new__", "__subclasshook__"}
    return type("Index", (), dict.fromkeys(operations, refuse))


@contextmanager
def hidden(places: Sequence[Place]) -> Iterator[list[Any]]:
    """Put an opaque object in each place, and yield them. Raises `UsesIndex` if one is used."""
    used: list[bool] = []
    opaque = _opaque(used)
    placeholders = [opaque() for _ in places]
    values = [vars(module)[name] for module, name in places]
    for (module, name), placeholder in zip(places, placeholders, strict=True):
        vars(module)[name] = placeholder
    try:
        yield placeholders
    finally:
        for (module, name), placeholder, value in zip(places, placeholders, values, strict=True):
            if vars(module).get(name) is not placeholder:
                used.append(True)
            vars(module)[name] = value
        if used:
            raise UsesIndex("uses its index")
