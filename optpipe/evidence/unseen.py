"""A bench that also has inputs which the search never sees."""

import math
import random
import re
from dataclasses import replace
from typing import Any

from optpipe.evidence.bench import Bench, quality_of
from optpipe.evidence.records import Quality
from optpipe.profile import Profile
from optpipe.runs.execute import prepare
from optpipe.runs.inputs import fill
from optpipe.runs.kinds import kind_for
from optpipe.runs.labels import class_names, table_rows
from optpipe.runs.request import Request

CHECKS = 3
"""Calls on unseen inputs, each of the search's batch size."""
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


class CheckingBench(Bench):
    def __init__(self, request: Request, profile: Profile, prompts: tuple[str, ...]) -> None:
        source = request.source(profile)
        kind = kind_for(request, source)
        caller = prepare(request, profile, kind)
        loaded = caller.pipe, caller.inputs.model
        # Made now, so that a prompt which the model cannot take is refused before the search.
        self._callers: list[Any] = [
            kind.prepare(other, source, lambda: loaded, None)
            for other in unseen_requests(request, caller, prompts)
        ]
        for other in self._callers if kind.name == "text" else ():
            # The first caller took them out of the model's settings.
            other.inputs = replace(other.inputs, stop_tokens=caller.inputs.stop_tokens)
        self._benches: list[Bench] = []
        super().__init__(kind, caller)

    def judge(self, profile: Profile) -> Quality:
        quality = quality_of(self.compare(profile)[0])
        if "cache_steps" not in self.notes:
            return quality
        skipped = re.search(r"skipped (\d+) of", self.notes["cache_steps"])
        return replace(quality, skipped_steps=int(skipped[1]) if skipped else 0)

    def judge_unseen(self, profile: Profile) -> list[Quality]:
        self._benches = self._benches or [Bench(self.kind, caller) for caller in self._callers]
        return [quality_of(bench.compare(profile)[0]) for bench in self._benches]


def unseen_requests(request: Request, caller: Any, prompts: tuple[str, ...]) -> list[Request]:
    """Other seeds, and other labels or prompts. The shapes of an image call stay the same."""
    seen_labels = getattr(caller.inputs, "labels", None) or ()
    labels = []
    if seen_labels:
        known = set(class_names(caller.pipe).values()) or range((table_rows(caller.pipe) or 1) - 1)
        labels = sorted(set(known) - set(seen_labels)) or list(seen_labels)
        random.Random(request.seed).shuffle(labels)
    each, rows = len(request.prompts), len(seen_labels)
    calls = max(CHECKS, math.ceil(len(prompts) / (each or 1)))
    prompts = prompts or tuple(text for text in PROMPTS if text not in request.prompts) or PROMPTS
    return [
        replace(
            request,
            seed=(request.seed + 1 + number) % 2**63,
            labels=tuple(map(str, fill(labels, rows * calls)[rows * number :][:rows])),
            prompts=tuple(fill(prompts, each * calls)[each * number :][:each]),
        )
        for number in range(calls)
    ]
