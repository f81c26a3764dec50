"""Running a call stock and optimized, in an order that tells whose fault a difference is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from optpipe import settings
from optpipe.comparison.buffers import keeping_buffers
from optpipe.comparison.calling import Caller, Recording, unobtrusively
from optpipe.comparison.judge import Judge, Verdict, why_incomparable
from optpipe.comparison.result import Comparison
from optpipe.engine import profile_of, set_aside
from optpipe.errors import InputError, abridge
from optpipe.measure.rounds import interleave, speedup
from optpipe.profile import Profile
from optpipe.rules.report import Report
from optpipe.runtime.changes import changes_of
from optpipe.runtime.compat import is_compiled_by_user
from optpipe.runtime.monitor import Stats, each_warning_once
from optpipe.runtime.target import models_in, unwrap
from optpipe.transforms.quantize.layers import QuantizedLayer
from optpipe.tune.bench import Stopwatch

_STOCK = Profile("stock")
_NOT_REPEATABLE = (
    "the call is not repeatable in stock, so nothing can be judged: make any generator inside it, "
    "and copy any input that it changes"
)


def compare_sides(
    pipe: Any, profile: Profile, call: Callable[[Any], Any], seed: int, rounds: int
) -> Comparison:
    subject = unwrap(pipe)
    with unobtrusively(pipe), set_aside(subject), keeping_buffers(subject), each_warning_once():
        _require_stock(subject)
        caller = Caller(pipe, call, seed)
        stopwatch, within_rounding = Stopwatch(caller), Judge(caller, _STOCK, replays=False)

        stock, again = _record_twice(caller, caller.requiring_use())
        incomparable = why_incomparable(stock)
        drift = Verdict() if incomparable else _drift(caller, profile, stock, again)
        del again

        with stopwatch.applying(profile) as applied:
            first, second = _record_twice(caller, nullcontext())
            report, stats = (applied.report, applied.stats) if applied else (Report([]), Stats())

        verdict = Verdict()
        if incomparable:
            verdict.fail(*incomparable)
        elif drift.failures:
            verdict.fail(_NOT_REPEATABLE)
            verdict.notes += [f"Between two stock calls, {drift.failures[0]}."]
        elif lasting := within_rounding(stock, caller.record()).failures:
            verdict.fail(
                f"stock's outputs changed once {profile.name} was undone, so a rule or the call "
                f"changes something for good: {lasting[0]}"
            )
        else:
            judge = Judge(caller, profile, replays=True)
            verdict = judge(stock, first)
            # The first call builds and captures, and later ones may take another path.
            if not (verdict.failures or within_rounding(first, second).identical):
                verdict = judge(stock, second)
            verdict.notes += _notes(caller, profile, verdict, drift, stock, second)

        sides = interleave([replace(profile, rules=()), profile], stopwatch.visit, rounds, _unsaid)
    ratio, within_noise = speedup(sides[0].round_seconds, sides[1].round_seconds)
    return Comparison(
        profile=profile.name,
        failures=verdict.failures,
        identical=verdict.identical,
        repeatable=not drift.failures,
        errors=verdict.errors,
        speedup=ratio,
        within_noise=within_noise,
        stock=sides[0],
        optimized=sides[1],
        report=report,
        stats=stats,
        notes=list(dict.fromkeys(verdict.notes)),
        pictures=verdict.pictures,
    )


def _unsaid(progress: str) -> None:
    """A library prints nothing."""


def _record_twice(
    caller: Caller, around_second: AbstractContextManager[None]
) -> tuple[Recording, Recording]:
    profile, first = profile_of(caller.pipe), caller.record()
    if profile_of(caller.pipe) is not profile:
        raise InputError(
            "The call optimizes the pipeline, so there is no stock to compare with. "
            "Leave that to compare()."
        )
    with around_second:
        try:
            return first, caller.record()
        except Exception as error:
            if not profile:
                error.add_note("This call worked once in stock. Copy any input that it changes.")
            raise


def _drift(caller: Caller, profile: Profile, stock: Recording, again: Recording) -> Verdict:
    """Between two stock calls. It must be within rounding, and within the profile's limits."""
    for limits in _STOCK, profile:
        drift = Judge(caller, limits, replays=False)(stock, again)
        if drift.failures or drift.identical:
            return replace(drift, notes=[])
    pairs: dict[str, Any] = {p: (leaf, again.leaves[p]) for p, leaf in stock.leaves.items()}
    varying = abridge(p for p, pair in pairs.items() if not np.array_equal(*pair)) or "the model"
    note = f"Two stock calls differ a little in {varying}, which adds to the errors."
    return replace(drift, notes=[note])


def _require_stock(pipe: Any) -> None:
    for name, network in models_in(pipe).items():
        for module in network.modules():
            if changes := changes_of(module):
                raise InputError(
                    f"{name} is optimized by {changes.profile} through another pipeline or model, "
                    "so there is no stock to compare with. Undo that first."
                )
            if is_compiled_by_user(module):
                raise InputError(
                    f"{name} is under torch.compile, so there is no stock to compare with. "
                    "Give compare() the model as it was before that."
                )
            if isinstance(module, QuantizedLayer):
                raise InputError(
                    f"{name} was loaded quantized, so there is no stock to compare with. "
                    "Load the original, and give compare() the profile that quantizes it."
                )


def _notes(
    caller: Caller,
    profile: Profile,
    verdict: Verdict,
    drift: Verdict,
    stock: Recording,
    optimized: Recording,
) -> Iterator[str]:
    if not settings.optimization_enabled():
        yield "INFERENCE_OPTIMIZE is off, so both sides ran stock."
    yield from drift.notes
    if any(error.measure == "differences" and error.value for error in verdict.errors):
        yield (
            "Integers and text must be equal, though rounding can change a close choice. To tell "
            "that from damage, return the scores, or use num_beams=1."
        )
    if stock.device != optimized.device:
        yield f"Stock ran on {stock.device}, and {profile.name} on {optimized.device}."
    if verdict.failures and caller.is_sampler and profile.is_judged_by_step and not optimized.trace:
        yield "The steps could not be recorded, so only the final outputs count."
    is_numeric = any(error.measure == "relative error" for error in verdict.errors)
    is_unstated = not profile.is_judged_by_step and profile.tolerance.max_relative_error is None
    if verdict.failures and is_numeric and is_unstated:
        yield "The limit allows only rounding. State max_relative_error in the profile's tolerance."
