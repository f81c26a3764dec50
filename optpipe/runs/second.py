"""Inputs that differ from a call's own, to show up a rule that keeps something stale."""

import random
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from optpipe.runs.media.labels import class_names, table_rows

PROMPTS = (
    "A lighthouse in a winter storm",
    "An old map of a harbour town",
    "A fox asleep under a fern",
    "The last train of the night",
    "A kitchen full of copper pans",
    "Two children flying a kite",
    "A bridge across a dry valley",
    "The market on a rainy morning",
)


def other_prompts(seen: Collection[str]) -> tuple[str, ...]:
    return tuple(text for text in PROMPTS if text not in seen) or PROMPTS[1:] + PROMPTS[:1]


def other_labels(pipe: Any, seen: list[int], seed: int) -> list[int]:
    known = set(class_names(pipe).values()) or range((table_rows(pipe) or 1) - 1)
    labels = sorted(set(known) - set(seen))
    random.Random(seed).shuffle(labels)
    return labels or seen[1:] + seen[:1]


def other_guidance(scale: float | None) -> float | None:
    """It stays above 1, since that decides the shapes."""
    return 1 + (scale - 1) * 0.75 if scale and scale > 1 else scale


def with_other_seeds(inputs: Any) -> Any:
    seed, *seeds = ((seed + inputs.batch) % 2**63 for seed in (inputs.seed, *(inputs.seeds or ())))
    return replace(inputs, seed=seed, seeds=seeds or None)
