"""Timing profiles in turns, and telling a difference from noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, TypeVar

from optpipe.errors import InputError

MIN_ROUNDS, MAX_ROUNDS = 6, 1000  # With fewer, no result could pass the sign test.
SIGNIFICANCE = 0.05
Subject = TypeVar("Subject")


class Visit(NamedTuple):
    seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class Saving:
    amount: float
    within_noise: bool


@dataclass(frozen=True)
class Side:
    """One of several profiles that were timed in turns."""

    seconds: float
    memory_bytes: float
    round_seconds: list[float]
    round_bytes: list[int]


def check_rounds(rounds: int) -> None:
    if not MIN_ROUNDS <= rounds <= MAX_ROUNDS:
        raise InputError(f"--rounds must be from {MIN_ROUNDS} to {MAX_ROUNDS}, not {rounds}.")


def interleave(
    subjects: Sequence[Subject],
    visit: Callable[[Subject], Visit],
    rounds: int,
    progress: Callable[[str], None],
    earlier: Sequence[Side] = (),
) -> list[Side]:
    """Every other round runs backwards, so that a steady drift favours no side."""
    visits = [list(map(Visit, side.round_seconds, side.round_bytes)) for side in earlier]
    visits = visits or [[] for _ in subjects]
    for number in range(len(visits[0]), rounds):
        progress(f"Timing round {number + 1} of {rounds}")
        for index in range(len(subjects))[:: -1 if number % 2 else 1]:
            visits[index].append(visit(subjects[index]))
    columns = ([list(column) for column in zip(*side, strict=True)] for side in visits)
    return [Side(median(seconds), median(sizes), seconds, sizes) for seconds, sizes in columns]


def rounds_needed(rounds: int) -> int:
    """How many rounds must agree, for a two-sided sign test to pass."""
    needed, outcomes = rounds + 1, 0
    while 2 * (outcomes := outcomes + math.comb(rounds, needed - 1)) / 2**rounds <= SIGNIFICANCE:
        needed -= 1
    return needed


def saving(before: Sequence[float], after: Sequence[float]) -> Saving:
    amount = median(before) - median(after)
    agreeing = sum(
        (first - second) * amount > 0 for first, second in zip(before, after, strict=True)
    )
    return Saving(float(amount), agreeing < rounds_needed(len(before)))


def method(rounds: int) -> str:
    return (
        f"Medians of {rounds} rounds, in which the sides take turns, forwards and then backwards. "
        f"A difference is within noise unless {rounds_needed(rounds)} rounds agree with its sign "
        f"(a sign test at {SIGNIFICANCE:.0%})."
    )
