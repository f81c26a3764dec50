"""A record of changes to objects, so that they can be taken back in reverse order."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Journal:
    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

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

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()
