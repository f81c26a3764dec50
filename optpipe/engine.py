"""Applying a profile's rules to a pipeline, and taking them back."""

from __future__ import annotations

import copy
import threading
from dataclasses import dataclass, replace
from typing import Any, Literal

from optpipe import settings
from optpipe.errors import InputError, OptpipeError, ProfileError, RewriteError, abridge, first_line
from optpipe.profile import Profile, ProfileSource, load_profile
from optpipe.rules import Phase, Rule, Site, Skip
from optpipe.rules.registry import PlannedRule, plan
from optpipe.runtime.monitor import Monitor, Stats
from optpipe.runtime.target import Target, count_shards, models_in

NO_SITE = "no site in this model"
_CLAIM = "_optpipe_claim"
_engine_lock = threading.RLock()


@dataclass(frozen=True)
class RuleReport:
    rule: str
    status: Literal["applied", "skipped"]
    fidelity: str
    sites: tuple[str, ...] = ()
    """The paths of what was rewritten."""
    note: str = ""
    """How the rule was used, and why it passed over anything."""

    @property
    def has_no_site(self) -> bool:
        return self.note.endswith(NO_SITE)

    def __str__(self) -> str:
        count = f"{len(self.sites)} site{'' if len(self.sites) == 1 else 's'}"
        outcome = count if self.status == "applied" else self.status
        return f"{self.rule}: {outcome}" + (f" ({self.note})" if self.note else "")


class Report(tuple[RuleReport, ...]):
    """One entry for each rule, in the order applied. It can be indexed by a rule's name too."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return {entry.rule: entry for entry in self}[key]
        return super().__getitem__(key)

    def __str__(self) -> str:
        lines = [str(entry) for entry in self if not entry.has_no_site]
        if absent := [entry.rule for entry in self if entry.has_no_site]:
            lines.append(f"{NO_SITE}: {', '.join(absent)}")
        return "\n".join(lines)


class _Claim:
    """Marks an object as optimized. A copy of the object is stock, so it carries no claim."""

    def __init__(self, applied: Applied) -> None:
        self.applied = applied

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _owner(instance: object) -> Applied | None:
    claim = getattr(instance, "__dict__", {}).get(_CLAIM)
    # A shallow copy of a pipeline shares its attributes, but is not what was claimed.
    return claim.applied if claim and claim.applied._holds(instance) else None


class Applied:
    """The result of `optimize`. As a context manager, it undoes itself on exit."""

    def __init__(
        self, pipeline: Any, profile: Profile, strict: bool, keep_originals: bool = True
    ) -> None:
        self._pipeline = pipeline
        self._profile = profile
        self._monitor = Monitor(strict)
        self._keep_originals = keep_originals
        self._can_undo = True
        self._target: Target | None = None
        self._entries: list[RuleReport] = []

    @property
    def report(self) -> Report:
        """For each rule, the sites that it rewrote, or why it was skipped."""
        notes = self._monitor.notes
        return Report(
            replace(entry, note=_join([entry.note, notes.get(entry.rule, "")]))
            for entry in self._entries
        )

    @property
    def stats(self) -> Stats:
        """The captures, compiles and fallbacks so far, as a snapshot."""
        return copy.deepcopy(self._monitor.stats)

    @property
    def can_undo(self) -> bool:
        """False once `keep_originals=False` has let a rule free the weights that it replaced."""
        return self._can_undo

    def warmup(self, *args: Any, **call_args: Any) -> None:
        """Make one call and discard it, so that live calls like it compile and capture nothing."""
        import torch

        devices = {p.device for m in models_in(self._pipeline).values() for p in m.parameters()}
        gpus = [device for device in devices if device.type == "cuda"]
        with (
            self._monitor.lock,
            self._monitor.warming_up(),
            torch.no_grad(),
            torch.random.fork_rng(gpus),
        ):
            generation = self._target and self._target.generation
            (generation.warm_up if generation else self._pipeline)(*args, **call_args)

    def undo(self) -> None:
        """Make the pipeline stock again, keeping any weights loaded since. Repeats do nothing."""
        with _engine_lock, self._monitor.lock:
            if not self._can_undo:
                raise InputError(
                    f"{self._profile.name} cannot be undone or replaced: keep_originals=False "
                    "freed the original weights. Load the model again."
                )
            if self._target is not None:
                self._target.journal.undo()
                self._target = None

    def __enter__(self) -> Applied:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if self._can_undo or kind is None:  # A refusal must not hide the block's own error.
            self.undo()

    def _holds(self, instance: object) -> bool:
        held = (self._pipeline, *self._target.models.values()) if self._target else ()
        return any(instance is candidate for candidate in held)

    def _request(self) -> tuple[object, ...]:
        return self._profile.rules, self._profile.shapes, self._monitor.strict, self._keep_originals

    def _is_current(self) -> bool:
        """Whether applying the rules again would change nothing, or cannot be done."""
        complete = all(entry.status == "applied" or entry.has_no_site for entry in self._entries)
        unchanged = all(map(self._holds, models_in(self._pipeline).values()))
        return unchanged and (complete or not self._can_undo)

    def _skip_everything(self, reason: str) -> None:
        self._entries = [
            RuleReport(entry.rule.name, "skipped", entry.rule.fidelity.value, note=reason)
            for entry in plan(self._profile.rules)
        ]

    def _apply(self) -> None:
        everything = models_in(self._pipeline)
        models = {name: model for name, model in everything.items() if not _owner(model)}
        shared = [
            Skip(f"{name} is already optimized through another pipeline, by {owner._profile.name}")
            for name, model in everything.items()
            if (owner := _owner(model))
        ]
        for owner in filter(None, map(_owner, everything.values())):
            # Two locks taken in two orders would deadlock.
            self._monitor.lock = owner._monitor.lock
        target = self._target = Target(self._pipeline, models, self._monitor, self._profile.shapes)
        target.keep_originals = self._keep_originals
        try:
            steps = plan(self._profile.rules)
            target.rules = [step.rule for step in steps]
            self._entries = [_apply_rule(step, target, shared) for step in steps]
            if self._pipeline not in everything.values():
                target.intercept_calls()
            for instance in dict.fromkeys((self._pipeline, *models.values())):
                target.journal.set(instance, _CLAIM, _Claim(self))
        except BaseException:
            self.undo()
            raise

    def _commit(self) -> None:
        steps = self._target.irreversible_steps if self._target else []
        self._can_undo = not steps
        try:
            for step in steps:
                step()
            if steps:
                from optpipe.runtime.weights import leave_mapped_files

                for model in models_in(self._pipeline).values():
                    leave_mapped_files(model)
        except Exception as error:
            raise RewriteError(
                f"{self._profile.name} failed while replacing weights: {first_line(error)}. With "
                "keep_originals=False that cannot be rolled back. Load the model again."
            ) from error


def _join(notes: list[str]) -> str:
    return "; ".join(dict.fromkeys(note for note in notes if note))


def _unless_split(match: Site | Skip, rule: Rule, target: Target) -> Site | Skip:
    """No graph, static or CUDA, may hold an exchange between ranks."""
    if isinstance(match, Skip) or rule.phase is Phase.WEIGHTS:
        return match
    name = match.path.partition(".")[0]
    if name in target.split:
        is_recorded = rule.phase >= Phase.COMPILE
        return Skip(f"parallel splits {name}, and no graph spans ranks") if is_recorded else match
    if name in target.models and count_shards(target.models[name]) > 1:
        fix = "" if any(other.name == "parallel" for other in target.rules) else " (add parallel)"
        return Skip(f"{name} runs on transformers' tensor-parallel layers{fix}")
    return match


def _apply_rule(step: PlannedRule, target: Target, shared: list[Skip]) -> RuleReport:
    rule, place = step.rule, "while matching"
    try:
        matches = [*(_unless_split(match, rule, target) for match in rule.match(target)), *shared]
        sites = [match for match in matches if isinstance(match, Site)]
        for site in sites:
            place = f"at {site.path}"
            rule.rewrite(site, target)
    except OptpipeError:
        raise
    except Exception as error:
        raise RewriteError(
            f"{rule.name} failed {place}: {first_line(error)}. Every change was rolled back. "
            "Remove the rule from the profile to go on without it."
        ) from error

    if not matches and not rule.optional:
        classes = abridge(type(model).__name__ for model in target.models.values())
        raise ProfileError(
            f"{rule.name} found no site in this model ({classes}). Remove the rule, "
            f"or write `- {rule.name}: {{optional: true}}`."
        )
    return report_on(step, matches)


def report_on(step: PlannedRule, matches: list[Site | Skip]) -> RuleReport:
    rule, sites = step.rule, [match for match in matches if isinstance(match, Site)]
    notes = [f"added for {step.needed_by}"] if step.needed_by else []
    notes += [site.note for site in sites]
    notes += [match.reason for match in matches if isinstance(match, Skip)]
    notes += [] if matches else [NO_SITE]
    paths = tuple(site.path for site in sites)
    status: Any = "applied" if sites else "skipped"
    return RuleReport(rule.name, status, rule.fidelity.value, paths, _join(notes))


def optimize(
    pipe: Any,
    profile: ProfileSource | None = None,
    *,
    strict: bool = False,
    keep_originals: bool = True,
) -> Applied:
    """Apply a profile to a loaded pipeline or model, in place.

    `profile` is a shipped name, a path or a dict; by default `OPTPIPE_PROFILE`, or auto.
    It replaces any profile applied before. The device and dtype stay as they are. With `strict`,
    a call raises rather than take a slower path, or capture a graph after `warmup`. Without
    `keep_originals`, weights that `quantize` replaces are freed, and `undo` then raises.
    """
    settings.check_switches()
    resolved = load_profile(profile)
    models_in(pipe)  # Refuses anything that is not a pipeline or a model.
    applied = Applied(pipe, resolved, strict, keep_originals)
    with _engine_lock:
        previous = _owner(pipe)
        if previous and previous._pipeline is not pipe:
            raise InputError("This model is optimized as part of a pipeline. Undo that first.")
        if previous and previous._request() == applied._request():
            applied = previous  # One handle, so that either caller's undo works.
            if settings.optimization_enabled() and applied._is_current():
                return applied
        if previous:
            previous.undo()
        if not settings.optimization_enabled():
            applied._skip_everything("INFERENCE_OPTIMIZE is off")
            return applied
        try:
            applied._apply()
        except OptpipeError:
            if previous:
                previous._apply()
            raise
        applied._commit()
    return applied
