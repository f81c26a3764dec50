"""The logits and scores that a call returns, which are judged as a text run's are."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from optpipe.comparison.calling import Recording
from optpipe.runs.text.outputs import TextOutputs

_NEGLIGIBLE = 30
"""Nats below the likeliest token, where a whole vocabulary adds up to no chance."""


def logit_paths(stock: Recording, judged: Recording, vocabularies: Collection[int]) -> list[str]:
    """Vectors as wide as a vocabulary. Probabilities are too, but lie within 1 of each other."""
    return [
        path
        for path, first, _ in _float_pairs(stock, judged)
        if first.shape[-1] in vocabularies and np.ptp(first) > 1
    ]


def as_texts(recording: Recording, paths: Iterable[str]) -> list[TextOutputs]:
    """Arrays of the same rows are joined, since `generate` returns one for each step."""
    by_rows = defaultdict(list)
    for path in paths:
        array: Any = recording.leaves[path]
        array = np.atleast_2d(array)
        by_rows[len(array), array.shape[-1]].append(array.reshape(len(array), -1, array.shape[-1]))
    texts = []
    for arrays in by_rows.values():
        logits = np.concatenate(arrays, axis=1)
        logits = np.maximum(logits, logits.max(axis=-1, keepdims=True) - _NEGLIGIBLE)
        logits[np.isneginf(logits)] = 0
        texts.append(TextOutputs(logits.argmax(axis=-1), logits, choices=None))
    return texts


def with_the_same_cut(stock: Recording, judged: Recording) -> tuple[Recording, Recording]:
    """Rounding moves a token across sampling's top-k or top-p, where its score is -inf."""
    ours, theirs = dict(stock.leaves), dict(judged.leaves)
    for path, first, second in _float_pairs(stock, judged):
        if (np.isneginf(first) != np.isneginf(second)).any():
            ours[path], theirs[path] = _restored(first, second), _restored(second, first)
    return replace(stock, leaves=ours), replace(judged, leaves=theirs)


def _restored(scores: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A score that was cut is at most the lowest that was kept."""
    lowest = scores.min(axis=-1, keepdims=True, where=np.isfinite(scores), initial=np.inf)
    is_cut = np.isneginf(scores) & np.isneginf(other).any(axis=-1, keepdims=True)
    return np.where(is_cut & np.isfinite(lowest), np.minimum(other, lowest), scores)


def _float_pairs(
    stock: Recording, judged: Recording
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for path, first in stock.leaves.items():
        second = judged.leaves.get(path)
        if (
            isinstance(first, np.ndarray)
            and isinstance(second, np.ndarray)
            and first.dtype.kind == second.dtype.kind == "f"
            and first.shape == second.shape
            and first.ndim
            and first.size
        ):
            yield path, first, second
