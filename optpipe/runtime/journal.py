"""A record of changes to objects, so that they can be taken back in reverse order."""

import itertools
from collections.abc import Callable
from typing import Any

_ABSENT = object()
_clock = itertools.count()


class Journal:
    def __init__(self) -> None:
        self._undo_steps: list[tuple[int, Callable[[], object]]] = []

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append((next(_clock), step))

    def set(self, owner: object, name: str, value: Any) -> None:
        """Set an attribute of one instance. Undo keeps a value that the user has set since."""
        # An attribute that came from the class is restored by deleting the instance's own.
        inherited = name not in vars(owner) and hasattr(type(owner), name) and name != "__class__"
        previous = _ABSENT if inherited else getattr(owner, name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if getattr(owner, name, _ABSENT) is not value:
                return
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

        self.on_undo(restore)

    def undo(self, *others: "Journal") -> None:
        """With `others`, all in one order: their changes may be to objects that they share."""
        while pending := [each._undo_steps for each in (self, *others) if each._undo_steps]:
            _, step = max(pending, key=lambda steps: steps[-1][0]).pop()
            step()
