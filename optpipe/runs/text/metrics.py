"""How far one language model's outputs are from another's."""

from dataclasses import dataclass, replace

import numpy as np

from optpipe.errors import InputError
from optpipe.profile import Tolerance
from optpipe.runs.text.outputs import TextOutputs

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
    """Of the baseline's tokens: 0.01 is a rise of 1%."""

    @property
    def severity(self) -> float:
        return self.kl


@dataclass(frozen=True)
class TextAgreement:
    rows: list[TextDistance]
    worst: TextDistance
    """Each measure at its worst, over all rows."""
    identical: bool
    finite: bool
    stray: tuple[int, int] | None
    """The row and the step of a greedy token that its own logits do not explain."""

    def joined(self, other: "TextAgreement", first_row: int) -> "TextAgreement":
        """The verdict on both, without their rows. `other`'s start at `first_row`."""
        both = self.identical and other.identical, self.finite and other.finite
        stray = other.stray and (first_row + other.stray[0], other.stray[1])
        return TextAgreement([], _worst([self.worst, other.worst]), *both, stray or self.stray)

    def with_top1_at_most(self, shares: list[float]) -> "TextAgreement":
        pairs = zip(self.rows, shares, strict=True)
        rows = [replace(row, top1=min(row.top1, share)) for row, share in pairs]
        return replace(self, rows=rows, worst=_worst(rows))

    def failures(self, tolerance: Tolerance) -> list[str]:
        if not self.finite:
            return ["the logits hold NaN or infinity"]
        found = []
        most, least = tolerance.max_kl, tolerance.min_top1
        if most is not None and self.worst.kl > most:
            found.append(f"KL divergence {self.worst.kl:.3g} is above max_kl {most:g}")
        if least is not None and self.worst.top1 < least:
            found.append(f"top-1 agreement {self.worst.top1:.3f} is below min_top1 {least:g}")
        if self.stray:
            found.append("token {1} of row {0} is not the likeliest".format(*self.stray))
        return found


def first_difference(baseline: TextOutputs, candidate: TextOutputs, row: int) -> int | None:
    first, second = baseline.row(row), candidate.row(row)
    shared = min(len(first), len(second))
    if len(differing := np.flatnonzero(first[:shared] != second[:shared])):
        return int(differing[0])
    return None if len(first) == len(second) else shared


def compare(
    baseline: TextOutputs, candidate: TextOutputs, dtype: str, fed: TextOutputs | None = None
) -> TextAgreement:
    """`fed` is the candidate on the baseline's tokens, which is needed if its own differ."""
    fed = fed or candidate
    if fed.logits.shape != baseline.logits.shape:
        shapes = f"{baseline.logits.shape} against {fed.logits.shape}"
        raise InputError(f"The logits differ in shape: {shapes}.")
    rows = []
    with np.errstate(all="ignore"):  # NaN is a result here.
        for row in range(len(baseline.tokens)):
            tokens = baseline.row(row)[: baseline.kept_steps]
            first, second = (side.logits[row, : len(tokens)] for side in (baseline, fed))
            parted = first_difference(baseline, candidate, row)
            rows.append(_distance(first, second, tokens, parted, dtype))
        stray = _stray(candidate, dtype) if candidate.greedy else None
    worst = _worst(rows)
    identical = worst.first_difference is None and np.array_equal(baseline.logits, fed.logits)
    finite = all(side.is_finite() for side in (baseline, candidate, fed))
    return TextAgreement(rows, worst, identical, finite, stray)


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


def _distance(
    baseline: np.ndarray, logits: np.ndarray, tokens: np.ndarray, parted: int | None, dtype: str
) -> TextDistance:
    divergence = loss = 0.0
    for step, token in enumerate(tokens):  # One at a time, since float64 doubles their size.
        expected, actual = _log_softmax(baseline[step]), _log_softmax(logits[step])
        divergence += np.sum(np.exp(expected) * (expected - actual))
        loss += expected[token] - actual[token]
    likeliest = logits.argmax(axis=-1)
    agrees = is_near_top(baseline, likeliest, dtype)
    return TextDistance(
        first_difference=parted,
        top1=float(agrees.mean()),
        near_ties=int(np.sum(agrees & (likeliest != baseline.argmax(axis=-1)))),
        kl=float(np.maximum(divergence / len(tokens), 0)),
        perplexity_change=float(np.expm1(loss / len(tokens))),
    )


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def is_near_top(logits: np.ndarray, tokens: np.ndarray, dtype: str, choices: int = 1) -> np.ndarray:
    """Whether each token is among the `choices` likeliest, or a near-tie with the last of them."""
    place = max(logits.shape[-1] - choices, 0)
    top = logits.max(axis=-1) if choices == 1 else np.partition(logits, place)[:, place]
    chosen = logits[np.arange(len(tokens)), tokens]
    return top - chosen <= TIE_WIDTHS[dtype] * np.abs(logits).max(axis=-1)


def _stray(outputs: TextOutputs, dtype: str) -> tuple[int, int] | None:
    """Right logits do not show that the right token was taken from them."""
    for row, logits in enumerate(outputs.logits):
        tokens = outputs.row(row)[: outputs.kept_steps]
        if not (likely := is_near_top(logits[: len(tokens)], tokens, dtype)).all():
            return row, int(likely.argmin())
    return None
