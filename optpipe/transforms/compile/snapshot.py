"""Python values that a graph depends on, kept so that a change can be noticed or taken back."""

import operator
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from optpipe.runtime.contents import Contents

_ABSENT = object()


class Snapshot:
    def __init__(self) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._contents = Contents()
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._values: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = []

    def keep(self, container: Any) -> None:
        """Follow the contents of a list, set, dict or array."""
        if isinstance(container, np.ndarray):
            self._arrays.append((container, container.copy()))
        elif id(container) not in self._containers:
            copy = dict(container) if isinstance(container, dict) else list(container)
            self._containers[id(container)] = container, copy
            self._contents.add(container)

    def attribute(self, owner: object, name: str) -> Any:
        def read() -> Any:
            try:
                return getattr(owner, name, None)
            except ValueError:  # An empty closure cell.
                return None

        return self._follow(read, partial(setattr, owner, name))

    def member(self, kind: type, name: str) -> Any:
        return self._follow(partial(vars(kind).get, name), partial(setattr, kind, name))

    def entry(self, scope: dict[str, Any], name: str) -> Any:
        return self._follow(partial(scope.get, name, _ABSENT), partial(scope.__setitem__, name))

    def variable(self, name: str) -> str:
        """An environment variable. Interning lets it be compared by identity like the rest."""
        return self._follow(lambda: sys.intern(repr(os.environ.get(name))), lambda _: None)

    def _follow(self, read: Callable[[], Any], write: Callable[[Any], object]) -> Any:
        self._values.append((read, write, value := read()))
        return value

    def is_current(self) -> bool:
        for read, _, value in self._values:
            if read() is not value:
                return False
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                return False
        return self._contents.is_current()

    def restore(self) -> None:
        for container, copy in self._containers.values():
            if len(container) == len(copy) and all(
                map(operator.is_, _items(container), _items(copy))
            ):
                continue
            put_back(container, copy)
        for read, write, value in self._values:
            if read() is not value:
                write(value)
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...] = copy


def put_back(container: Any, contents: Any) -> None:
    """Give a list, set or dict its earlier contents, in place."""
    if isinstance(container, list):
        container[:] = contents
        return
    remove = container.pop if isinstance(container, dict) else container.remove
    for added in set(container) - set(contents):
        remove(added)
    container.update(contents)


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
