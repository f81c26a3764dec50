"""Applying a profile's rules to a pipeline, and taking them back."""

from __future__ import annotations

import copy
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet, WeakValueDictionary

from optpipe import settings
from optpipe.errors import InputError, OptpipeError, RewriteError, first_line
from optpipe.profile import Profile, ProfileSource, load_profile
from optpipe.rules import Fidelity, Rule, Site, Skip
from optpipe.rules.applying import apply_rules, check_sharing, require_a_site
from optpipe.rules.registry import plan
from optpipe.rules.report import Report, RuleReport, merge
from optpipe.runtime.changes import Changes, NotCopied, changes_of, undo
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor, Stats, logger
from optpipe.runtime.target import Target, denoisers_in, models_in, network_of, unwrap
from optpipe.runtime.tiers import tiers_in

_CLAIM = "_optpipe_claim"
_engine_lock = threading.RLock()
_NOT_THE_MODEL = (
    "optimize changes a model in place, and returns a handle for its report and undo. "
    "Keep using the model: write `applied = optpipe.optimize(model)`."
)


class _Claim(NotCopied):
    """Marks a pipeline, or a bare model, as optimized."""

    def __init__(self, applied: Applied) -> None:
        self.applied = applied


def _applied_to(pipeline: object) -> Applied | None:
    claim = getattr(pipeline, "__dict__", {}).get(_CLAIM)
    # A shallow copy of a pipeline shares its attributes, but is not what was claimed.
    return claim.applied if claim and claim.applied._pipeline is pipeline else None


def profile_of(pipeline: object) -> Profile | None:
    """The one that is applied to it now."""
    applied = _applied_to(pipeline)
    return applied._profile if applied else None


def _is_in_use(changes: Changes) -> bool:
    """Whether the network is still part of the pipeline through which it was optimized."""
    pipeline = changes.pipeline()
    return pipeline is not None and changes.model in models_in(pipeline).values()


def _take_over_dropped_models(pipeline: Any) -> None:
    """Make stock again the networks that another pipeline optimized, and then let go."""
    found = filter(None, map(changes_of, models_in(pipeline).values()))
    foreign = [changes for changes in found if changes.pipeline() is not pipeline]
    if foreign:
        gc.collect()  # The result must not depend on when a deleted pipeline is collected.
    for changes in foreign:
        if not changes.is_final and not _is_in_use(changes):
            with changes.monitor.alone():
                undo([changes])


class Applied:
    """The result of `optimize`. As a context manager, it undoes itself on exit."""

    def __init__(self, pipeline: Any, profile: Profile, strict: bool, keep_originals: bool) -> None:
        self._pipeline = pipeline
        self._profile = profile
        self._monitor = Monitor(strict)
        self._keep_originals = keep_originals
        self._wrapper: Any = None
        """The transformers pipeline around the model, if `optimize` was given one."""
        self._journal = Journal()
        """Of changes to the pipeline itself. Each network keeps its own."""
        self._changes: WeakSet[Changes] = WeakSet()
        self._target: Target | None = None
        self._entries: list[RuleReport] = []
        self._warned_of: list[str] = []

    @property
    def report(self) -> Report:
        """For each rule, the sites that it rewrote, or why it was skipped."""
        notes = self._monitor.notes
        entries = (entry.with_note(notes.get(entry.rule, "")) for entry in self._entries)
        return Report(entries, tiers_in(self._pipeline))

    @property
    def stats(self) -> Stats:
        """The captures, compiles and fallbacks so far, as a snapshot."""
        return copy.deepcopy(self._monitor.stats)

    @property
    def can_undo(self) -> bool:
        """False once `keep_originals=False` has let a rule free the weights that it replaced."""
        return not any(changes.is_final and _is_in_use(changes) for changes in self._changes)

    def warmup(self, *args: Any, **call_args: Any) -> None:
        """Make one call and discard it, so that live calls like it compile and capture nothing."""
        import torch

        devices = {p.device for m in models_in(self._pipeline).values() for p in m.parameters()}
        devices |= (
            {self._target.offloader.device} if self._target and self._target.offloader else set()
        )
        gpus = [device for device in devices if device.type == "cuda"]
        with (
            self._monitor.lock,
            self._monitor.warming_up(),
            torch.no_grad(),
            torch.random.fork_rng(gpus),
        ):
            generation = self._target and self._target.generation
            call = self._wrapper or (generation.warm_up if generation else self._pipeline)
            call(*args, **call_args)

    def undo(self) -> None:
        """Make the pipeline stock again, keeping any weights loaded since. Repeats do nothing."""
        with _engine_lock, self._monitor.alone():
            if not self.can_undo:
                raise InputError(
                    f"{self._profile.name} cannot be undone or replaced: keep_originals=False "
                    "freed the original weights. Load the model again."
                )
            undo([each for each in self._changes if not each.is_final], self._journal)
            self._target = None

    def __enter__(self) -> Applied:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if self.can_undo or kind is None:  # A refusal must not hide the block's own error.
            self.undo()

    if not TYPE_CHECKING:  # For `model = optimize(model)`, which type checkers should still catch.

        def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
            raise InputError(_NOT_THE_MODEL)

        def __getattr__(self, name: str) -> NoReturn:
            hint = f" {_NOT_THE_MODEL}" if hasattr(vars(self).get("_pipeline"), name) else ""
            raise AttributeError(f"Applied has no attribute {name!r}.{hint}", name=name, obj=self)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "What optimize returns cannot be pickled or copied. Copy the pipeline, which gives a "
            "stock one, and optimize that."
        )

    def _request(self) -> tuple[object, ...]:
        return self._profile.rules, self._profile.shapes, self._monitor.strict, self._keep_originals

    def _is_current(self) -> bool:
        """Whether applying the rules again would change nothing, or cannot be done."""
        complete = all(entry.status == "applied" or entry.has_no_site for entry in self._entries)
        return bool(self._target) and not self._new_models() and (complete or not self.can_undo)

    def _new_models(self) -> dict[str, Any]:
        """The networks that these rules have not met, and no others have changed."""
        met, new = set(self._target.models.values() if self._target else ()), {}
        for name, model in models_in(self._pipeline).items():
            if model not in met and not changes_of(model):
                new[name] = model
                met.add(model)  # One network may serve under two names.
        return new

    def _skip_everything(self, reason: str) -> None:
        self._entries = [
            RuleReport(entry.rule.name, "skipped", entry.rule.fidelity.value, note=reason)
            for entry in plan(self._profile.rules)
        ]

    def _apply(self) -> None:
        models, steps = self._new_models(), plan(self._profile.rules)
        shared = []
        for name, model in models_in(self._pipeline).items():
            if changes := changes_of(model):
                if is_in_use := _is_in_use(changes):
                    check_sharing(name, changes, self._profile.name, steps)
                how = "through another pipeline" if is_in_use else "for good"
                shared.append(Skip(f"{name} is already optimized {how}, by {changes.profile}"))
                self._monitor.lock = changes.monitor.lock  # Two locks could deadlock.
        target = self._target = Target(self._pipeline, models, self._monitor, self._profile.shapes)
        target.keep_originals = self._keep_originals
        try:
            target.rules = [step.rule for step in steps]
            self._entries = apply_rules(steps, target, self._rewrite, shared)
            for step, entry in zip(steps, self._entries, strict=True):
                require_a_site(step.rule, entry, target)
            if self._pipeline not in models_in(self._pipeline).values():
                target.intercept_calls(self._journal)
            self._journal.set(self._pipeline, _CLAIM, _Claim(self))
        except BaseException:
            self.undo()
            raise

    def _extend(self, target: Target) -> None:
        """Apply the rules to replaced networks alone, where the others cannot be undone."""
        kept, new = dict(target.models), self._new_models()
        with self._monitor.lock:
            target.models = WeakValueDictionary(new)
            try:
                added = apply_rules(plan(self._profile.rules), target, self._rewrite, [])
            except BaseException:
                undo(list(filter(None, map(changes_of, new.values()))))
                target.models = WeakValueDictionary(kept)
                target.irreversible_steps.clear()
                target.last_steps.clear()
                raise
            target.models = WeakValueDictionary(kept | new)
        self._entries = [merge(*pair, new) for pair in zip(self._entries, added, strict=True)]

    def _rewrite(self, rule: Rule, site: Site, target: Target) -> None:
        """Record the changes with the network that holds the site, or else with the pipeline."""
        changes, steps = None, target.irreversible_steps
        if (model := target.models.get(network_of(site.path))) is not None:
            maker = self._pipeline, self._profile.name, self._monitor
            changes = changes_of(model) or Changes(model, *maker)
            self._changes.add(changes)
            if rule.fidelity is Fidelity.LOSSY:
                changes.lossy_rules[rule.name] = rule
        earlier = len(steps)
        with Journal() as meanwhile:
            meanwhile.set(target, "journal", changes.journal if changes else self._journal)
            rule.rewrite(site, target)
        if changes and len(steps) > earlier:
            steps.insert(earlier, partial(setattr, changes, "is_final", True))

    def _warn_of_stock_denoisers(self) -> None:
        stock = [name for name, net in denoisers_in(self._pipeline).items() if not changes_of(net)]
        if self._entries and stock and stock != self._warned_of:
            self._warned_of = stock
            reasons = [e.note for e in self._entries if e.note and not (e.sites or e.has_no_site)]
            logger.warning(
                "No rule of %s applies to %s, so expect stock speed%s.",
                self._profile.name,
                " or ".join(stock),
                f" ({'; '.join(dict.fromkeys(reasons))})" if reasons else "",
            )

    def _commit(self) -> None:
        if (target := self._target) is None:
            return
        last_steps, target.last_steps = target.last_steps, []
        if target.irreversible_steps:
            self._replace_weights(target)
        for step in last_steps:
            step()

    def _replace_weights(self, target: Target) -> None:
        from optpipe.runtime.weights import leave_mapped_files

        steps, target.irreversible_steps = target.irreversible_steps, []
        try:
            for step in steps:
                step()
            for model in models_in(self._pipeline).values():
                leave_mapped_files(model)
        except Exception as error:
            raise RewriteError(
                f"{self._profile.name} failed while replacing weights: {first_line(error)}. With "
                "keep_originals=False that cannot be rolled back. Load the model again."
            ) from error


def optimize(
    pipe: Any,
    profile: ProfileSource | None = None,
    *,
    strict: bool = False,
    keep_originals: bool = True,
) -> Applied:
    """Apply a profile to a diffusers or transformers pipeline, or to a model, in place.

    `profile` is a shipped name, a path or a dict; by default `OPTPIPE_PROFILE`, or auto.
    It replaces any profile applied before. The device and dtype stay as they are. With `strict`,
    a call raises rather than take a slower path, or capture a graph after `warmup`, and this raises
    if hooks keep a required rule from a denoiser. Without `keep_originals`, weights that
    `quantize` replaces are freed, and `undo` then raises.

    Optimizing again with the same profile is harmless, and serves any component replaced since. A
    deep copy or a pickle of the pipeline is stock.
    """
    settings.check_switches()
    resolved = load_profile(profile)
    subject = unwrap(pipe)
    models_in(subject)  # Refuses anything that is not a pipeline or a model.
    with _engine_lock:
        applied = _replace_profile(Applied(subject, resolved, strict, keep_originals))
    applied._wrapper = None if pipe is subject else pipe
    if settings.optimization_enabled():
        applied._warn_of_stock_denoisers()
    return applied


@contextmanager
def set_aside(pipe: Any) -> Iterator[None]:
    """Stock inside the block. Then any profile is back under the same handle, without graphs."""
    with _engine_lock:
        _take_over_dropped_models(pipe)
        if applied := _applied_to(pipe):
            applied.undo()
    try:
        yield
    finally:
        with _engine_lock:
            if left := _applied_to(pipe):
                left.undo()
            if applied:
                applied._apply()
                applied._commit()
                applied._monitor.forget_warm_up()


def _replace_profile(applied: Applied) -> Applied:
    pipe = applied._pipeline
    previous, is_enabled = _applied_to(pipe), settings.optimization_enabled()
    _take_over_dropped_models(pipe)
    if not previous and (changes := changes_of(pipe)) and _is_in_use(changes):
        raise InputError("This model is optimized as part of a pipeline. Undo that first.")
    if previous and previous._request() == applied._request():
        applied = previous  # One handle, so that either caller's undo works.
        if is_enabled and applied._is_current():
            return applied
        if is_enabled and applied._target and not applied.can_undo:
            applied._extend(applied._target)
            applied._commit()
            return applied
    if previous:
        previous.undo()
    if not is_enabled:
        applied._skip_everything("INFERENCE_OPTIMIZE is off")
        return applied
    try:
        applied._apply()
    except OptpipeError:
        if previous:
            previous._apply()
            previous._commit()
        raise
    applied._commit()
    return applied
