"""Choosing what stays on the GPU. This is arithmetic on sizes in bytes."""

from dataclasses import dataclass

SLOTS = 2
"""One block computes while the next is copied."""


@dataclass(frozen=True)
class Sizes:
    rest: int
    blocks: list[int]
    hoisted: list[int]

    @property
    def floor(self) -> int:
        """The least that these weights can run in."""
        slots = min(SLOTS, len(self.blocks)) * max(self.blocks, default=0)
        return self.rest + slots + self.in_passing

    @property
    def in_passing(self) -> int:
        """A hoisted layer that does not stay is copied for the moment of its use."""
        return max(self.hoisted, default=0)


@dataclass(frozen=True)
class Plan:
    streamed: frozenset[int]
    """The blocks, by number, that take turns in the slots."""
    hoisted: int
    """How many of the hoisted layers stay."""
    fits_graphs: bool = False


def plan(
    sizes: Sizes, room: int, most_blocks: int | None = None, graphs: int | None = None
) -> Plan:
    """As much stays as `room` holds, and the blocks that stream are spread among the others.

    The memory of `graphs` comes after that of blocks, and before that of hoisted layers.
    """
    blocks = sizes.blocks
    spare = max(room, sizes.floor) - sizes.rest - sizes.in_passing - sum(blocks)
    forced = 0 if most_blocks is None else max(len(blocks) - most_blocks, 0)
    if spare >= 0 and not forced:
        fits_graphs, kept = graphs is not None and graphs <= spare, 0
        spare -= graphs if graphs and fits_graphs else 0
        while kept < len(sizes.hoisted) and (spare := spare - sizes.hoisted[kept]) >= 0:
            kept += 1
        return Plan(frozenset(), kept, fits_graphs)
    least = sum(sorted(blocks)[len(blocks) - forced :])  # Fewer blocks than `forced` miss it.
    streamed = _spread(blocks, max(SLOTS * max(blocks) - spare, least))
    return Plan(frozenset(streamed), 0)


def _spread(sizes: list[int], total: int) -> set[int]:
    """Numbers whose sizes reach `total` at an even pace, so that copying never pauses.

    The first is the last to be taken, since a skipped step runs only that block.
    """
    taken, reached = set(), 0
    for number, size in enumerate(sizes):
        if reached * (len(sizes) - 1) < total * number:
            taken.add(number)
            reached += size
    for number in reversed(range(len(sizes))):
        if reached < total and number not in taken:
            taken.add(number)
            reached += sizes[number]
    return taken
