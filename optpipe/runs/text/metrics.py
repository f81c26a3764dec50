"""How far one language model's outputs are from another's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optpipe.errors import InputError
from optpipe.profile import Tolerance
from optpipe.runs.text.outputs import Sketch, TextOutputs
from optpipe.runs.text.sampling import TOP_K

TIE_WIDTHS = {"float32": 1e-4, "float16": 0.004, "bfloat16": 0.03}
"""The gap between two logits that rounding can close, as a share of the largest logit's size."""


@dataclass(frozen=True)
class TextDistance:
    first_difference: int | None
    """The first new token that differs, counted from 0."""
    top1: float
    """The share of steps at which the likeliest token is the baseline's, or a near-tie with it."""
    near_ties: int
    """The steps that agree only as a near-tie."""
    kl: float
    """KL(baseline || candidate) in nats, as the mean over the steps."""
    perplexity_change: float
    """Of the baseline's choices, over the steps with all their logits: 0.01 is a rise of 1%."""

    @property
    def severity(self) -> float:
        return self.kl


@dataclass(frozen=True)
class TextAgreement:
    rows: list[TextDistance]
    worst_by_length: dict[int, TextDistance]
    steps: int
    misses: int
    """Of all rows together: the steps at which the likeliest token does not agree."""
    identical: bool
    finite: bool
    fault: tuple[int, str] | None
    """A row whose tokens its own logits do not explain, and how."""

    @property
    def worst(self) -> TextDistance:
        """Each measure at its worst, over all rows."""
        return _worst(list(self.worst_by_length.values()))

    def joined(self, other: "TextAgreement", first_row: int) -> "TextAgreement":
        """The verdict on both, without their rows. `other`'s start at `first_row`."""
        return TextAgreement(
            rows=[],
            worst_by_length=_by_length(
                [*self.worst_by_length.items(), *other.worst_by_length.items()]
            ),
            steps=self.steps + other.steps,
            misses=self.misses + other.misses,
            identical=self.identical and other.identical,
            finite=self.finite and other.finite,
            fault=self.fault or (other.fault and (first_row + other.fault[0], other.fault[1])),
        )

    def failures(self, tolerance: Tolerance) -> list[str]:
        if not self.finite:
            return ["the logits hold NaN or infinity"]
        most, least, found = tolerance.max_kl, tolerance.min_top1, []
        if most is not None and self.worst.kl > most:
            found.append(f"KL divergence {self.worst.kl:.3g} is above max_kl {most:g}")
        # Short rows have an allowance for chance, so all their steps are also judged as one.
        shares = [(length, row.top1) for length, row in self.worst_by_length.items()]
        shares.append((self.steps, (self.steps - self.misses) / self.steps))
        if low := [share for length, share in shares if share < _least_top1(length, tolerance)]:
            found.append(f"top-1 agreement {min(low):.3f} is below min_top1 {least:g}")
        if self.fault:
            found.append(self.fault[1].format(row=self.fault[0]))
        return found

    def notes(self, tolerance: Tolerance) -> list[str]:
        if self.failures(tolerance) or self.worst.top1 >= (tolerance.min_top1 or 0):
            return []
        return [
            f"min_top1 is meant for {tolerance.full_length} tokens, and shorter rows may miss it "
            f"by chance. In all, {self.steps - self.misses:,} of {self.steps:,} steps agree."
        ]


def _least_top1(steps: int, tolerance: Tolerance) -> float:
    """A share varies by chance as one over the root of its steps. One miss in three is 67%."""
    least, full_length = tolerance.min_top1 or 0, tolerance.full_length or 0
    return least if steps >= full_length else 1 - (1 - least) * math.sqrt(full_length / steps)


def first_difference(baseline: TextOutputs, candidate: TextOutputs, row: int) -> int | None:
    first, second = baseline.row(row), candidate.row(row)
    shared = min(len(first), len(second))
    if len(differing := np.flatnonzero(first[:shared] != second[:shared])):
        return int(differing[0])
    return None if len(first) == len(second) else shared


def compare(baseline: TextOutputs, candidate: TextOutputs, dtype: str) -> TextAgreement:
    """If their tokens differ, one of the two must have followed the other."""
    expected, actual = baseline.following or baseline, candidate.following or candidate
    if actual.logits.shape != expected.logits.shape:
        shapes = f"{expected.logits.shape} against {actual.logits.shape}"
        raise InputError(f"The logits differ in shape: {shapes}.")
    rows = range(len(baseline.tokens))
    with np.errstate(all="ignore"):  # NaN is a result here.
        distances = [
            _distance(expected, actual, row, first_difference(baseline, candidate, row), dtype)
            for row in rows
        ]
        fault = next(_faults(candidate, dtype), None)
    lengths = [len(actual.row(row)) for row in rows]
    pairs = list(zip(lengths, distances, strict=True))
    theirs = actual.arrays()
    return TextAgreement(
        rows=distances,
        worst_by_length=_by_length(pairs),
        steps=sum(lengths),
        misses=sum(round(length * (1 - row.top1)) for length, row in pairs),
        identical=all(row.first_difference is None for row in distances)
        and all(
            np.array_equal(mine, theirs.get(name, mine)) for name, mine in expected.arrays().items()
        ),
        finite=baseline.is_finite() and candidate.is_finite(),
        fault=fault,
    )


def _by_length(rows: list[tuple[int, TextDistance]]) -> dict[int, TextDistance]:
    worst: dict[int, TextDistance] = {}
    for length, row in rows:
        worst[length] = _worst([worst[length], row]) if length in worst else row
    return worst


def _worst(rows: list[TextDistance]) -> TextDistance:
    partings = [row.first_difference for row in rows if row.first_difference is not None]
    changes = np.array([row.perplexity_change for row in rows])
    return TextDistance(  # Unlike Python's max, NumPy's keeps a NaN.
        first_difference=min(partings, default=None),
        top1=min(row.top1 for row in rows),
        near_ties=max(row.near_ties for row in rows),
        kl=float(np.max([row.kl for row in rows])),
        perplexity_change=float(changes[np.abs(changes).argmax()]),
    )


class _Step(NamedTuple):
    """One step's logits: all of them, or a sketch's."""

    tokens: np.ndarray | None
    logits: np.ndarray
    rest: float
    size: float

    @property
    def likeliest(self) -> int:
        return int(self.logits.argmax() if self.tokens is None else self.tokens[0])

    def allows(self, token: int, dtype: str, choices: int = 1) -> bool:
        """Whether it is among the `choices` likeliest, or a near-tie with the last of them."""
        place = max(len(self.logits) - choices, 0)
        bar = self.logits.max() if choices == 1 else np.partition(self.logits, place)[place]
        if self.tokens is None:
            logit = self.logits[token]
        elif choices > 1 and token not in self.tokens:
            return bool(bar == self.logits[-1])  # So far down, all logits are near-ties.
        else:  # A token that a sketch lacks is at most as likely as its last.
            logit = self.logits[self.tokens == token].max(initial=self.logits[-1])
        return bool(bar - logit <= TIE_WIDTHS[dtype] * self.size)

    def log_chances(self) -> np.ndarray:
        """Of each token that it has, and last of all others together."""
        logits = np.append(self.logits.astype(np.float64), self.rest)
        logits -= logits.max()
        return logits - np.log(np.exp(logits).sum())


def _merged(
    p_tokens: np.ndarray, p: np.ndarray, q_tokens: np.ndarray, q: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Two sketches' log chances of the same events, with the least divergence that they allow.

    The events are each shared token, the tokens that only `p` has, and all others.
    """
    _, in_p, in_q = np.intersect1d(p_tokens, q_tokens, return_indices=True)
    lost = np.delete(p[:-1], in_p)
    p_lost, q_unshared = np.logaddexp.reduce(lost), np.logaddexp.reduce(np.delete(q, in_q))
    fair_share = q_unshared + p_lost - np.logaddexp(p_lost, p[-1])
    # They are in the rest of `q`, and none of them is likelier than its last token.
    q_lost = np.fmin.reduce([fair_share, q[-1], q[-2] + np.log(len(lost))])
    q_others = q_unshared + np.log(-np.expm1(q_lost - q_unshared))
    return np.append(p[in_p], [p_lost, p[-1]]), np.append(q[in_q], [q_lost, q_others])


def _step(outputs: TextOutputs, row: int, step: int) -> _Step | None:
    if step < outputs.kept_steps:
        logits = outputs.logits[row, step]
        return _Step(None, logits, -math.inf, np.abs(logits).max())
    if outputs.later is None:
        return None
    sketch: Sketch = outputs.later[row, step - outputs.kept_steps]
    return _Step(sketch.top_tokens, sketch.top_logits, float(sketch.rest), float(sketch.size))


def _distance(
    baseline: TextOutputs, candidate: TextOutputs, row: int, parted: int | None, dtype: str
) -> TextDistance:
    divergences, losses, agreeing, near_ties = [], [], 0, 0
    tokens = candidate.row(row)
    for step, token in enumerate(tokens):  # One at a time, since float64 doubles their size.
        first, second = _step(baseline, row, step), _step(candidate, row, step)
        if first is None or second is None:  # Of a stored run's step, only the token is left.
            known, choices = first or second, candidate.choices or TOP_K
            agreeing += known is None or known.allows(token, dtype, choices)
            continue
        expected, actual = first.log_chances(), second.log_chances()
        if first.tokens is not None and second.tokens is not None:
            expected, actual = _merged(first.tokens, expected, second.tokens, actual)
        else:
            chosen = token if parted is None or step < parted else first.likeliest
            losses.append(expected[chosen] - actual[chosen])
        terms = np.exp(expected) * (expected - actual)
        divergences.append(np.sum(terms, where=expected != -math.inf))
        agrees = first.allows(second.likeliest, dtype)
        agreeing += agrees
        near_ties += agrees and second.likeliest != first.likeliest
    return TextDistance(
        first_difference=parted,
        top1=agreeing / len(tokens),
        near_ties=near_ties,
        kl=float(np.maximum(np.mean(divergences), 0)),
        perplexity_change=float(np.expm1(np.mean(losses))),
    )


def _faults(outputs: TextOutputs, dtype: str) -> Iterator[tuple[int, str]]:
    """Right logits do not show that the right token was taken from them."""
    choices = outputs.choices or 0
    allowed = "the likeliest" if choices == 1 else f"one of the {choices} likeliest"
    for row in range(len(outputs.tokens)):
        tokens = outputs.row(row)
        if outputs.cut_short and outputs.cut_short[row]:
            yield row, f"row {{row}} ends after {len(tokens):,} tokens, with no stop token"
        for number, token in enumerate(tokens if choices else ()):
            if (step := _step(outputs, row, number)) and not step.allows(token, dtype, choices):
                yield row, f"token {number} of row {{row}} is not {allowed}"
