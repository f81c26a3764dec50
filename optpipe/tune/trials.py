"""Measuring candidates once each, within a budget, and saving every result as it comes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from optpipe.errors import InputError
from optpipe.measure.rounds import Visit
from optpipe.measure.worker import Failed, OutOfTime, Worker
from optpipe.profile import Profile
from optpipe.runs import Progress
from optpipe.tune import calibration, records
from optpipe.tune.candidates import (
    STOCK,
    digest,
    in_effect,
    profile_of,
    stated_options,
    title,
)
from optpipe.tune.records import Candidate, Search, Trial


@dataclass
class Trials:
    search: Search
    folder: Path
    worker: Worker
    skipped: Collection[str]
    budget: float | None
    progress: Progress
    _deadline: float | None = None
    _stock_seconds: float | None = None

    def allows(self, rules: Collection[str]) -> bool:
        return not any(rule in self.skipped for rule in rules)

    def of(self, candidate: Candidate) -> Trial | None:
        """None if it comes to stock, does not fit the model, or has a rule that is left out."""
        return self._try(profile_of(candidate), [])

    def of_profile(self, profile: Profile) -> Trial | None:
        return self._try(profile, [profile.name] if profile.name else [])

    def sites(self, candidate: Candidate) -> dict[str, tuple[str, ...]]:
        return self._rehearse(profile_of(candidate), [])[0]

    def step_errors(self, base: Candidate) -> list[float]:
        """Of skipping each step alone, on the first `base` that asks. Empty if none can be."""

        def ask(method: str, options: dict[str, Any]) -> Any:
            rules = base.rules | {"cache_steps": options}
            return self._ask(method, profile_of(replace(base, rules=rules)))

        if not self.search.step_errors:
            self._start_clock()
            self.progress("Measuring the error of skipping single steps")
            try:
                steps = ask("record_unskipped", calibration.options_for([1]))
                errors = calibration.step_errors(steps, partial(ask, "skipping_error"))
            except (Failed, InputError) as error:
                self.progress(f"No schedule for cache_steps: {error}")
                return []
            self.search.step_errors = errors
            records.save(self.search, self.folder)
        return self.search.step_errors

    def _start_clock(self) -> None:
        if self.budget is not None and self._deadline is None:  # Catching up on a search is free.
            self._deadline = monotonic() + self.budget

    def _ask(self, method: str, profile: Profile) -> Any:
        if self._deadline is None:
            return self.worker.ask(method, profile)
        if (left := self._deadline - monotonic()) <= 0:
            raise OutOfTime
        return self.worker.ask(method, profile, seconds=left)

    def _rehearse(
        self, profile: Profile, names: list[str]
    ) -> tuple[dict[str, tuple[str, ...]], Trial | None]:
        """Each rule's sites, or else the trial that records why applying them fails."""
        asked = Candidate({rule.name: stated_options(rule) for rule in profile.rules})
        if not self.allows(asked.rules):
            return {}, None
        if failed := self.search.trial(digest(asked)):
            return {}, failed
        try:
            return {entry.rule: entry.sites for entry in self._ask("rehearse", profile)}, None
        except InputError:
            return {}, None
        except Failed as error:
            return {}, self._keep(Trial(digest(asked), asked, names, str(error)))

    def _try(self, profile: Profile, names: list[str]) -> Trial | None:
        sites, failed = self._rehearse(profile, names)
        key, candidate = in_effect(profile, sites)
        if not candidate.rules or not self.allows(candidate.rules):
            return failed
        if trial := self.search.trial(key):
            trial.profiles = list(dict.fromkeys(trial.profiles + names))
            return trial
        self._start_clock()
        return self._keep(self._measure(Trial(key, candidate, names)))

    def _measure(self, trial: Trial) -> Trial:
        """Stock is timed before and after, so that a change in the machine's load cancels."""
        stock, profile = profile_of(STOCK), profile_of(trial.candidate)
        before, self._stock_seconds = self._stock_seconds or visit_stock(self._ask).seconds, None
        try:
            quality = self._ask("judge", profile)
            visit = self._ask("visit", profile)
            after = self._stock_seconds = self._ask("visit", stock).seconds
        except (Failed, InputError) as error:
            trial.failure = str(error)
        else:
            trial.quality, trial.memory_bytes = quality, visit.memory_bytes
            trial.speedup = (before + after) / 2 / visit.seconds
        return trial

    def _keep(self, trial: Trial) -> Trial:
        trials = self.search.trials
        trials.append(trial)
        records.save(self.search, self.folder)
        figures = "failed" if trial.failure else f"{trial.speedup:.2f}x, {trial.quality}"
        outcome = ", ".join(filter(None, [figures, self.search.objection(trial)]))
        self.progress(f"{len(trials)}. {title(trial, trials)}: {outcome}")
        return trial


def visit_stock(ask: Callable[[str, Profile], Visit]) -> Visit:
    """What a candidate left behind may bring the process down, so a fresh one gets a try."""
    try:
        return ask("visit", profile_of(STOCK))
    except Failed:
        return ask("visit", profile_of(STOCK))
