"""One stay of a network on the GPU: its buffers, and the order of copies and computation.

A block's matrices point at the GPU only once they have arrived, and a streamed block's only during
its turn. So code that reads one at another time fails on the wrong device, and never gets another
block's values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optpipe.transforms.offload.cuda import Link
from optpipe.transforms.offload.layout import Layout
from optpipe.transforms.offload.plan import SLOTS, Plan
from optpipe.transforms.offload.slabs import Slab


@dataclass(eq=False)
class _Buffer:
    memory: Tensor
    holds: Slab | None = None
    filled: Any = None
    """The event at which `holds` has arrived."""
    read: Any = None
    """The event after which nothing reads it."""
    views: dict[Slab, list[Tensor]] = field(default_factory=dict)


class Residence:
    def __init__(self, layout: Layout, plan: Plan, link: Link) -> None:
        self.plan = plan
        self._layout, self._link = layout, link
        self._numbers = {slab: number for number, slab in enumerate(layout.blocks)}
        streamed = [layout.blocks[number] for number in plan.streamed]
        kept = [slab for slab, number in self._numbers.items() if number not in plan.streamed]
        kept += layout.rest, *layout.hoisted[: plan.hoisted]
        sizes = [slab.size for slab in kept]
        sizes += sorted(slab.size for slab in streamed)[-1:] * min(SLOTS, len(streamed))
        self.size = sum(sizes)
        with torch.inference_mode(False):
            buffers = list(map(_Buffer, link.allocate(self.size).split(sizes)))
        self._own, self._slots = dict(zip(kept, buffers, strict=False)), buffers[len(kept) :]
        self._turn: _Buffer | None = None
        """The slot of the block that is computing."""

    def begin_pass(self) -> None:
        self._arrive(self._layout.rest, self._own[self._layout.rest])

    def announce(self, block: Slab) -> None:
        """Its turn lasts until the next one's."""
        if block.is_away and not self._slots:  # Every block has stayed since an earlier pass.
            return
        self.end_turn()
        self._send_from(self._numbers[block])
        if (buffer := self._own.get(block)) is None:
            buffer = self._turn = next(slot for slot in self._slots if slot.holds is block)
        self._arrive(block, buffer)

    def end_turn(self) -> None:
        if (slot := self._turn) and slot.holds:
            slot.holds.point_home()
            slot.read, self._turn = self._link.mark(), None

    @contextmanager
    def visit(self, slab: Slab) -> Iterator[None]:
        """For a layer that is called out of turn: a hoisted one, or one of another block."""
        if buffer := self._own.get(slab):
            self._arrive(slab, buffer)
            yield
            return
        if slot := next((slot for slot in self._slots if slot.holds is slab), None):
            self._arrive(slab, slot)  # A fused block computes the next one's modulation.
        else:
            slab.point_at(slab.views_in(self._link.fetch(slab.host)))
        try:
            yield
        finally:
            slab.point_home()
            if slot:
                slot.read = self._link.mark()

    def settle(self) -> bool:
        """If every block's copy has begun, have all weights arrive. Then a pass moves nothing."""
        if not all(self._own[block].holds for block in self._layout.blocks):
            return False
        for slab, buffer in self._own.items():
            self._arrive(slab, buffer)
        return True

    def withdraw(self) -> None:
        """Every weight is the host's again, and may be written. The copies stay."""
        self.end_turn()
        for slab in self._layout.slabs:
            slab.point_home()
        self._link.drain()

    def close(self) -> None:
        """Frees the buffers now, though a frame or a traceback may still hold this."""
        self.withdraw()
        self._own, self._slots = {}, []

    def _send_from(self, first: int) -> None:
        """Start the copies of the blocks that come next, round into the next pass."""
        blocks = self._layout.blocks
        due, streamed = list[Slab](), list[Slab]()
        for block in blocks[first:] + blocks[:first]:
            if block not in self._own:
                if len(streamed) == len(self._slots):
                    break
                streamed.append(block)
            due.append(block)
        free = [slot for slot in self._slots if slot.holds not in streamed]
        in_slots = [slot.holds for slot in self._slots]
        for block in due:
            if block not in in_slots:
                self._send(block, self._own.get(block) or free.pop())

    def _send(self, slab: Slab, buffer: _Buffer) -> None:
        if buffer.holds is not slab:
            buffer.holds = None
            buffer.filled = self._link.send(buffer.memory[: slab.size], slab.host, buffer.read)
            buffer.holds = slab

    def _arrive(self, slab: Slab, buffer: _Buffer) -> None:
        if slab.is_away:
            return
        self._send(slab, buffer)
        self._link.wait(buffer.filled)
        if slab not in buffer.views:
            buffer.views[slab] = slab.views_in(buffer.memory)
        slab.point_at(buffer.views[slab])
