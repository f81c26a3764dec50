"""Sampling calls, timing sides in turns, and telling a difference from noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, TypeVar

from optpipe.errors import InputError

MIN_ROUNDS, MAX_ROUNDS = 6, 1000  # With fewer, no result could pass the sign test.
SIGNIFICANCE = 0.05
MAX_SETS = 3
"""Of rounds, while the outcome is in doubt."""
Subject = TypeVar("Subject")


class Visit(NamedTuple):
    seconds: float
    memory_bytes: int = 0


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


def sample(
    time: Callable[[], float], calls: int, warmups: int = 1, budget: float = math.inf
) -> list[float]:
    """The seconds of so many calls, or of fewer if they reach `budget`. `time` makes one."""
    for _ in range(warmups):
        time()
    seconds: list[float] = []
    while len(seconds) < calls and sum(seconds) < budget:
        seconds.append(time())
    return seconds


def interleave(
    subjects: Sequence[Subject],
    visit: Callable[[Subject], Visit],
    rounds: int,
    progress: Callable[[str], None],
    in_doubt: Callable[..., bool] = lambda *sides: False,
) -> list[Side]:
    """Every other round runs backwards, so that a steady drift favours no side."""
    visits: list[list[Visit]] = [[] for _ in subjects]
    for total in range(rounds, MAX_SETS * rounds + 1, rounds):
        for number in range(total - rounds, total):
            progress(f"Timing round {number + 1} of {total}")
            for index in range(len(subjects))[:: -1 if number % 2 else 1]:
                visits[index].append(visit(subjects[index]))
        columns = ([list(column) for column in zip(*side, strict=True)] for side in visits)
        sides = [Side(median(seconds), median(sizes), seconds, sizes) for seconds, sizes in columns]
        if not in_doubt(*sides):
            break
    return sides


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


def speedup(
    before: Sequence[float], after: Sequence[float], target: float = 1
) -> tuple[float, bool]:
    """The median of the rounds' ratios, and whether it is within noise of `target`.

    A load that comes or goes spoils one ratio, where it could move one side's median alone.
    """
    ratios = [first / second for first, second in zip(before, after, strict=True)]
    return median(ratios), saving(ratios, [target] * len(ratios)).within_noise


def method(rounds: int) -> str:
    return (
        f"Medians of {rounds} rounds, in which the sides take turns, forwards and then backwards. "
        f"A difference is within noise unless {rounds_needed(rounds)} rounds agree with its sign "
        f"(a sign test at {SIGNIFICANCE:.0%})."
    )
