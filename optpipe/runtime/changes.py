"""What rules have done to one network. The network holds this, so that the two are freed together.

Everything that a pipeline's networks share (the target, the graph cache, the monitor) refers to
them and to the pipeline only weakly. Dropping any of them then frees it, as in stock.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor

_ATTRIBUTE = "_optpipe_changes"


class NotCopied:
    """Becomes None in a deep copy or a pickle: a copy of what was optimized is stock."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Changes(NotCopied):
    def __init__(self, model: Any, pipeline: object, profile: str, monitor: Monitor) -> None:
        self.model = model
        self.pipeline: weakref.ref[Any] = weakref.ref(pipeline)
        """The one through which the network was optimized."""
        self.profile = profile
        self.monitor = monitor
        self.lossy_rules: dict[str, Any] = {}
        """Those that have changed it, by name."""
        self.is_final = False
        """Whether a rule has freed what undoing them would need."""
        self.journal = Journal()
        self.journal.set(model, _ATTRIBUTE, self)


def changes_of(model: object) -> Changes | None:
    holder = getattr(model, "_orig_mod", model)  # torch.compile's wrapper passes attributes on.
    changes = getattr(holder, "__dict__", {}).get(_ATTRIBUTE)
    return changes if changes and changes.model is model else None  # Not a shallow copy's.


def undo(changes: Sequence[Changes], *others: Journal) -> None:
    """Take back the networks' changes and those in other journals, in one order."""
    from optpipe.runtime.offloading import refresh_groups

    Journal().undo(*others, *(each.journal for each in changes))
    for each in changes:
        refresh_groups(each.model)
