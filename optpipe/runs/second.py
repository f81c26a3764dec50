"""Inputs that differ from a call's own, to show up a rule that keeps something stale."""

import random
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from optpipe.runs.media.inputs import Inputs, fill
from optpipe.runs.media.labels import class_names, label_names, table_rows
from optpipe.runs.text.inputs import TextInputs, encode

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


def other_image_inputs(inputs: Inputs, pipe: Any) -> Inputs:
    """The shapes stay, so that the call meets the same graphs and caches."""
    inputs = replace(_with_other_seeds(inputs), guidance=other_guidance(inputs.guidance))
    if inputs.labels:
        labels = fill(other_labels(pipe, inputs.labels, inputs.seed), inputs.batch)
        inputs = replace(inputs, labels=labels, label_names=label_names(pipe, labels))
    if inputs.prompts:
        each = inputs.images_per_prompt
        prompts = fill(other_prompts(inputs.prompts), inputs.batch // each)
        inputs = replace(inputs, prompts=[prompt for prompt in prompts for _ in range(each)])
    return inputs


def other_text_inputs(inputs: TextInputs, raw: bool, tokenizer: Any, vocabulary: int) -> TextInputs:
    """Each prompt keeps its length. Its end is what a chat template needs most."""
    inputs = _with_other_seeds(inputs)
    if not inputs.prompts:
        draw = random.Random(inputs.seed)
        rows = [draw.choices(range(vocabulary), k=len(row)) for row in inputs.prompt_tokens]
        return replace(inputs, prompt_tokens=rows)
    prompts, rows = fill(other_prompts(inputs.prompts), inputs.batch), []
    for prompt, seen in zip(prompts, inputs.prompt_tokens, strict=True):
        tokens = [token % vocabulary for token in encode(prompt, raw, tokenizer)]
        rows.append(fill(tokens[::-1], len(seen))[::-1])
    return replace(inputs, prompts=prompts, prompt_tokens=rows)


def _with_other_seeds(inputs: Any) -> Any:
    seed, *seeds = ((seed + inputs.batch) % 2**63 for seed in (inputs.seed, *(inputs.seeds or ())))
    return replace(inputs, seed=seed, seeds=seeds or None)
