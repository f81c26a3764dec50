"""Whether containers still hold the very same objects, found out with loops that stay inside C."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

_HOOKS = {"_forward_hooks", "_forward_pre_hooks"}
IRRELEVANT = frozenset(vars(nn.Module())) - {
    "training",
    "_modules",
    "_parameters",
    "_buffers",
    *_HOOKS,
}
"""The attributes of every nn.Module that cannot affect an inference call."""


class Contents:
    """Follows lists, sets and dicts by identity, since `==` would compare tensors' elements."""

    def __init__(self, containers: Iterable[Any] = ()) -> None:
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._sizes: list[int] = []
        self._views: list[Iterable[Any]] = []
        self._viewed: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._read: list[Any] = []
        for container in containers:
            self.add(container)

    def add(self, container: Any) -> None:
        if not container:
            self._empty.append(container)
            return
        self._filled.append(container)
        self._sizes.append(len(container))
        if type(container) is dict and container.keys() >= IRRELEVANT:  # A module's attributes.
            names = [name for name in container if name not in IRRELEVANT]
            self._readers.append(partial(operator.itemgetter(*names), container))
            self._read += self._readers[-1]()
            return
        views = [container, container.values()] if isinstance(container, dict) else [container]
        self._views += views
        self._viewed += chain(*views)

    def is_current(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._sizes:
            return False
        try:
            return _same(map(operator.call, self._readers), self._read) and _same(
                self._views, self._viewed
            )
        except KeyError:  # An attribute has gone, and another has come.
            return False


def _same(groups: Iterable[Iterable[Any]], seen: list[Any]) -> bool:
    return all(map(operator.is_, chain.from_iterable(groups), seen))
