"""A model's tensors as inputs of its graph, so that no artifact holds their values."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from torch import Tensor, nn

from optpipe.runtime.override import overrides_inside
from optpipe.runtime.placeholders import EmptyWeight
from optpipe.runtime.snapshot import Snapshot, containers_of, items_of

if TYPE_CHECKING:  # It imports diffusers, which other models do not need.
    from optpipe.transforms.join_linears import JoinedLayers

_MAX_NESTING = 4


@runtime_checkable
class _Joins(Protocol):
    groups: list[JoinedLayers]


class Weights:
    """Parameters, buffers, and tensors kept in attributes, lists and dicts. Tied ones count once.

    It holds until the model's `Watch` sees a change.
    """

    def __init__(self, model: nn.Module, left_out: Collection[tuple[int, str]] = ()) -> None:
        joiners = (each for each in overrides_inside(model) if isinstance(each, _Joins))
        self._groups = [group for each in joiners for group in each.groups if group.views()]
        joined = {id(p) for group in self._groups for p in _parameters_of(group)}
        self._containers = list(containers_of(model, _MAX_NESTING))
        self._places = [
            (container, name, value)
            for container in self._containers
            if type(container) in (dict, list)
            for name, value in items_of(container)
            if isinstance(value, Tensor) and not isinstance(value, EmptyWeight)
            if (id(container), name) not in left_out
        ]
        distinct = {id(tensor): tensor for *_, tensor in self._places}
        self.unjoined = [tensor for identity, tensor in distinct.items() if identity not in joined]
        numbers = {identity: number for number, identity in enumerate(distinct)}
        self.sharing = [(numbers[id(tensor)], id(tensor) in joined) for *_, tensor in self._places]
        """Which places hold the same tensor, and which a part of a joined one."""

    def read(self) -> list[Tensor]:
        if not self._groups:
            return self.unjoined
        return self.unjoined + [view for group in self._groups for view in group.views() or ()]

    def require_gradients(self) -> bool:
        return any(tensor.requires_grad for *_, tensor in self._places)

    @contextmanager
    def replaced_by(self, placeholders: Sequence[Tensor]) -> Iterator[list[str]]:
        """Put placeholders for `read()` into the model. Afterwards, whatever ran, it is as it was.

        On exit, the list holds the names that were assigned to meanwhile.
        """
        remaining = iter(placeholders)
        by_identity = {id(tensor): next(remaining) for tensor in self.unjoined}
        originals = Snapshot(self._containers)
        assigned: list[str] = []
        try:
            for group in self._groups:
                sets = group.parameter_sets()
                rows = [part.shape[0] for part in sets[0]]
                group.traced = [next(remaining) for _ in sets]
                parts = [part for view in group.traced for part in view.split(rows)]
                by_identity |= zip(map(id, _parameters_of(group)), parts, strict=True)
            for container, name, tensor in self._places:
                container[name] = by_identity[id(tensor)]
            before = Snapshot(self._containers)
            yield assigned
            changed = before.changed_keys()
            assigned += [key if isinstance(key, str) else "a list or a hook" for key in changed]
        finally:
            for group in self._groups:
                group.traced = None
            originals.restore()


def _parameters_of(group: JoinedLayers) -> list[Tensor]:
    return [parameter for parameters in group.parameter_sets() for parameter in parameters]
