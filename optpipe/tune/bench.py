"""One loaded model, on which profiles are applied, measured and undone."""

import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from optpipe import settings
from optpipe.engine import optimize
from optpipe.errors import OptpipeError
from optpipe.measure.memory import PeakMemory, stored_bytes
from optpipe.measure.rounds import Visit, sample
from optpipe.profile import Profile, Tolerance
from optpipe.rules.cache_static_model import CacheStaticModel
from optpipe.rules.registry import plan
from optpipe.rules.report import RuleReport
from optpipe.runs import identity
from optpipe.runs.kind import Kind
from optpipe.runs.media import metrics, rounding
from optpipe.runs.record import json_safe
from optpipe.runs.text import metrics as text_metrics
from optpipe.runtime.target import models_in
from optpipe.tune.records import Quality, Setup

VISIT_SECONDS, VISIT_CALLS = 0.25, 10
"""A visit times calls until it reaches either."""


class NotUndone(OptpipeError):
    """The model is no longer stock, so nothing more can be measured on it."""


class Stopwatch:
    """Times profiles on `caller`'s stock model, and undoes each."""

    def __init__(self, caller: Any) -> None:
        self.caller = caller

    @contextmanager
    def applying(self, profile: Profile) -> Iterator[Any]:
        if not profile.rules:  # Even an empty profile wraps the pipeline's call.
            yield None
            return
        names = [rule.name for rule in profile.rules]
        if "compile" in names and "cache_static_model" not in names:  # Or each visit would build.
            profile = replace(profile, rules=(*profile.rules, CacheStaticModel()))
        with optimize(self.caller.pipe, profile) as applied:
            yield applied

    def visit(self, profile: Profile) -> Visit:
        with self.applying(profile):
            memory = PeakMemory(self.caller.device)
            resident_before = memory.read().get("resident", 0)
            seconds = sample(self.caller.time, VISIT_CALLS, budget=VISIT_SECONDS)
            peak = memory.read()
            # The process also holds the libraries, and the unquantized weights that undo needs.
            on_host = _weight_bytes(self.caller.pipe) + peak.get("resident", 0) - resident_before
        return Visit(median(seconds), peak.get("allocated", on_host))


class Bench(Stopwatch):
    """`caller` holds a stock model, and does again after each method."""

    def __init__(self, kind: Kind, caller: Any) -> None:
        super().__init__(caller)
        self.kind = kind
        self.baseline = caller.record()[0]
        self._fingerprint = identity.weights_fingerprint(caller.pipe)
        self.notes: dict[str, str] = {}
        """By rule, after the call of the latest `compare`."""

    def setup(self) -> Setup:
        model, inputs = self.caller.inputs.model, json_safe(self.caller.inputs)
        del inputs["model"]["variant"]  # The fingerprint covers it, and stored searches lack it.
        newer = ("arguments",) if self.kind.name == "text" else ("frames", "fps")
        inputs = {k: v for k, v in inputs.items() if v or k not in newer}  # Likewise.
        return Setup(
            kind=self.kind.name,
            model=model.source,
            random_weights=model.random_weights,
            dtype=model.dtype,
            inputs=inputs,
            hardware=identity.hardware(self.caller.device) | {"host": platform.node()},
            versions=identity.versions(),
            triton=settings.triton_enabled(),
        )

    def rehearse(self, profile: Profile) -> list[RuleReport]:
        """What each rule rewrites, without a call."""
        with self.applying(profile) as applied:
            report = list(applied.report) if applied else []
        self._check_undone(profile)
        return report

    def compare(self, profile: Profile, tolerance: Tolerance | None = None) -> tuple[Any, str]:
        """The agreement of the final outputs with stock's, and any fallbacks of that call.

        With a `tolerance`, it has the steps and the nudges that `diff` would add.
        """
        with self.applying(profile) as applied:
            outputs = self.outputs()
            fallbacks = "; ".join(applied.stats.reasons) if applied else ""
            self.notes = {entry.rule: entry.note for entry in applied.report} if applied else {}
        self._check_undone(profile)
        if tolerance is None or self.kind.name == "text":
            return self.agreement(outputs), fallbacks
        by_step = profile.is_judged_by_step
        baseline = rounding.baseline_for(self.caller, self.baseline, outputs, tolerance, by_step)
        return metrics.compare(baseline, outputs), fallbacks

    def outputs(self) -> Any:
        """Of the model as it is now. Where its text parts from stock's, it follows stock's too."""
        outputs = self.caller.record()[0]
        if self.kind.name != "text" or np.array_equal(self.baseline.tokens, outputs.tokens):
            return outputs
        return replace(outputs, following=self.caller.follow(self.baseline.tokens))

    def agreement(self, outputs: Any) -> Any:
        return self.kind.agreement(self.baseline, outputs, self.caller.inputs.model.dtype)

    def _check_undone(self, profile: Profile) -> None:
        if identity.weights_fingerprint(self.caller.pipe) != self._fingerprint:
            names = ", ".join(rule.name for rule in profile.rules)
            raise NotUndone(f"Undoing {names} did not bring back the stock weights.")

    def prefixes(self, profile: Profile) -> list[tuple[RuleReport, Profile | None]]:
        """Each rule in the engine's order, with the profile up to it. None if it does nothing."""
        found: list[tuple[RuleReport, Profile | None]] = []
        so_far = replace(profile, rules=())
        for step, entry in zip(plan(profile.rules), self.rehearse(profile), strict=True):
            if entry.rule == "remap_keys":
                found.append((replace(entry, note="acts while loading, for stock too"), None))
            elif entry.status == "skipped":
                found.append((entry, None))
            else:
                so_far = replace(so_far, rules=(*so_far.rules, step.rule))
                found.append((entry, so_far))
        return found


def quality_of(agreement: Any) -> Quality:
    worst = agreement.worst
    if not agreement.finite:
        return Quality(None)
    if isinstance(worst, text_metrics.TextDistance):
        return Quality(None) if agreement.fault else Quality(worst.kl, top1=worst.top1)
    psnr = worst.psnr if math.isfinite(worst.psnr) else None
    return Quality(10 ** (-worst.psnr / 20), psnr, worst.latent_error)


def _weight_bytes(pipe: Any) -> int:
    networks = models_in(pipe).values()
    return stored_bytes(t for net in networks for t in (*net.parameters(), *net.buffers()))
