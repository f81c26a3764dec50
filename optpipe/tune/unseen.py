"""A bench that also has inputs which the search never sees."""

import math
import re
from dataclasses import replace
from statistics import mean
from typing import Any

from optpipe.profile import Profile
from optpipe.runs.execute import prepare
from optpipe.runs.kinds import kind_for
from optpipe.runs.media import metrics
from optpipe.runs.media.inputs import fill
from optpipe.runs.request import Request
from optpipe.runs.second import other_guidance, other_labels, other_prompts
from optpipe.tune.bench import Bench, quality_of
from optpipe.tune.records import Quality

CHECKS = 3
"""Calls on unseen inputs, each of the search's batch size."""
_SKIPPED = re.compile(r"skipped (\d+) of (\d+)")


class CheckingBench(Bench):
    def __init__(self, request: Request, profile: Profile, prompts: tuple[str, ...]) -> None:
        source = request.source(profile)
        kind = kind_for(request, source)
        caller = prepare(request, profile, kind)
        loaded = caller.pipe, caller.inputs.model
        # Made now, so that a prompt which the model cannot take is refused before the search.
        callers: list[Any] = [
            kind.prepare(other, source, lambda: loaded, None)
            for other in unseen_requests(request, caller, prompts)
        ]
        for other in callers if kind.name == "text" else ():
            # The first caller took them out of the model's settings.
            other.inputs = replace(other.inputs, stop_tokens=caller.inputs.stop_tokens)
        self._benches = [Bench(kind, other) for other in callers]  # While nothing was ever applied.
        self._unskipped: Any = None
        super().__init__(kind, caller)

    def judge(self, profile: Profile) -> Quality:
        quality = quality_of(self.compare(profile)[0])
        if (note := self.notes.get("quantize_attention")) is not None:
            counts = re.findall(r"(\d+) in fp8", note)
            quality = replace(quality, fp8_attentions=sum(map(int, counts)))
        if "cache_steps" not in self.notes:
            return quality
        skipped = _SKIPPED.search(self.notes["cache_steps"])
        return replace(quality, skipped_steps=int(skipped[1]) if skipped else 0)

    def record_unskipped(self, profile: Profile) -> int:
        """For `skipping_error`. Returns the steps of the call, which may start from an image."""
        with self.applying(profile) as applied:
            self._unskipped = self.outputs()
            counts = _SKIPPED.search(applied.report["cache_steps"].note)
        return int(counts[2]) if counts else 0

    def skipping_error(self, profile: Profile) -> float:
        """Of the average row. Against stock, other rules' rounding would hide a late step's."""
        with self.applying(profile):
            rows = metrics.compare(self._unskipped, self.outputs()).rows
        return mean(10 ** (-row.psnr / 20) for row in rows)

    def judge_unseen(self, profile: Profile) -> list[Quality]:
        """On one application, after the search's own call: a rule may keep something stale."""
        with self.applying(profile):
            self.caller.record()
            return [quality_of(bench.agreement(bench.outputs())) for bench in self._benches]


def unseen_requests(request: Request, caller: Any, prompts: tuple[str, ...]) -> list[Request]:
    """Other seeds, labels or prompts, and once guidance. An image call keeps its shapes."""
    seen_labels = getattr(caller.inputs, "labels", None) or ()
    labels = other_labels(caller.pipe, list(seen_labels), request.seed) if seen_labels else []
    guidance = other_guidance(getattr(caller.inputs, "guidance", None))
    each, rows = len(request.prompts), len(seen_labels)
    calls = max(CHECKS, math.ceil(len(prompts) / (each or 1)))
    prompts = prompts or other_prompts(request.prompts)
    return [
        replace(
            request,
            seed=(request.seed + 1 + number) % 2**63,
            guidance=request.guidance if number else guidance,
            labels=tuple(map(str, fill(labels, rows * calls)[rows * number :][:rows])),
            prompts=tuple(fill(prompts, each * calls)[each * number :][:each]),
        )
        for number in range(calls)
    ]
