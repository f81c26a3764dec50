"""Python state, copied so that a change to it can be noticed or taken back."""

import operator
from collections.abc import Callable, Iterable, Iterator, Set
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

_READ_IN_A_CALL = {"training", "_modules", "_parameters", "_buffers"}
_READ_IN_A_CALL |= {"_forward_hooks", "_forward_pre_hooks"}
_IRRELEVANT = frozenset(vars(nn.Module())) - _READ_IN_A_CALL


def containers_of(model: nn.Module, depth: int) -> Iterator[Any]:
    """Each module's attributes, and the lists and dicts in them, down to `depth` levels."""

    def walk(container: Any, depth: int) -> Iterator[Any]:
        yield container
        if depth and type(container) in (dict, list):
            for name, value in items_of(container):
                if isinstance(value, dict | list) and name not in _IRRELEVANT:
                    yield from walk(value, depth - 1)

    return (found for module in model.modules() for found in walk(vars(module), depth))


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


class Snapshot:
    """`is_current` runs on every call, over some 20,000 values, so its loops stay inside C.

    It holds flat lists for that: containers that were empty, those compared by value, and those
    whose every key and value is compared by identity.
    """

    def __init__(self, containers: Iterable[Any] = (), ignored: Set[str] = frozenset()) -> None:
        """A change to a module's attribute that is `ignored` goes unnoticed."""
        self._ignored = ignored
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._values: list[tuple[Callable[[], Any], Any, Callable[..., bool], Any]] = []
        self._empty: list[Any] = []
        self._by_value: list[Any] = []
        self._equal_to: list[Any] = []
        self._by_identity: list[Any] = []
        self._sizes: list[int] = []
        self._views: list[Iterable[Any]] = []
        self._viewed: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._read: list[Any] = []
        for container in containers:
            self.keep(container)

    def keep(self, container: Any, *, exact: bool = True) -> None:
        """Follow a list, set or dict. Unless `exact`, an equal value (1.0 for 1) is no change."""
        if id(container) in self._copies:
            return
        copy = dict(container) if isinstance(container, dict) else list(container)
        self._copies[id(container)] = container, copy
        if not container:
            self._empty.append(container)
        elif exact or any(map(torch.is_tensor, _views(copy)[-1])):
            self._keep_identities(container)  # `==` would compare tensors' elements.
        elif type(container) is dict and container.keys() & self._ignored:
            self._keep_identities(container)
        else:
            self._by_value.append(container)
            self._equal_to.append(copy)

    def _keep_identities(self, container: Any) -> None:
        self._by_identity.append(container)
        self._sizes.append(len(container))
        if type(container) is dict and container.keys() >= _IRRELEVANT:  # A module's attributes.
            unread = _IRRELEVANT | self._ignored
            names = [name for name in container if name not in unread]
            self._readers.append(partial(operator.itemgetter(*names), container))
            self._read += self._readers[-1]()
        else:
            self._views += _views(container)
            self._viewed += chain(*_views(container))

    def follow(
        self,
        read: Callable[[], Any],
        write: Callable[[Any], object] | None = None,
        same: Callable[[Any, Any], bool] = operator.is_,
    ) -> Any:
        """Follow the result of `read`, and return it. Without `write`, it cannot be restored."""
        self._values.append((read, value := read(), same, write))
        return value

    def is_current(self) -> bool:
        if any(self._empty) or list(map(len, self._by_identity)) != self._sizes:
            return False
        try:
            if not (
                _identical(map(operator.call, self._readers), self._read)
                and _identical(self._views, self._viewed)
                and self._by_value == self._equal_to
            ):
                return False
        except (KeyError, RuntimeError, ValueError):  # A name has gone, or a value is now an array.
            return False
        for read, value, same, _ in self._values:  # noqa: SIM110 (a generator is slower)
            if not same(read(), value):
                return False
        return True

    def changed_keys(self) -> Iterator[Any]:
        for container, copy in self._copies.values():
            now, earlier = dict(items_of(container)), dict(items_of(copy))
            yield from (key for key in now | earlier if now.get(key) is not earlier.get(key))

    def restore(self) -> None:
        for container, copy in self._copies.values():
            if len(container) != len(copy) or not _identical(
                _views(container), chain(*_views(copy))
            ):
                _put_back(container, copy)
        for read, value, same, write in self._values:
            if write and not same(read(), value):
                write(value)


def _views(container: Any) -> list[Iterable[Any]]:
    return [container, container.values()] if isinstance(container, dict) else [container]


def _identical(groups: Iterable[Iterable[Any]], seen: Iterable[Any]) -> bool:
    return all(map(operator.is_, chain.from_iterable(groups), seen))


def _put_back(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    remove = container.pop if isinstance(container, dict) else container.remove
    for added in set(container) - set(contents):
        remove(added)
    container.update(contents)
