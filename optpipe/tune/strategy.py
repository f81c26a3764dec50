"""Which candidates to try, and in what order.

Timings are noisy and quality is not, so quality steers wherever it can. Given the same results the
same candidates follow, which is how a search resumes.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product, starmap
from typing import Any

from optpipe.profile import Profile
from optpipe.rules import Fidelity
from optpipe.rules.registry import plan, rule_class
from optpipe.tune.calibration import best_gaps, options_for
from optpipe.tune.candidates import STOCK
from optpipe.tune.records import Candidate, Trial
from optpipe.tune.trials import Trials

SHARES = (0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9)
"""Of a call's steps, for `cache_steps` to compute."""
MAX_LAYER_GROUPS = 10
CLEAR_GAIN = 1.05
"""One trial's timing must be this much better before it steers the search."""


def explore(trials: Trials, profiles: Sequence[Profile]) -> None:
    """What `compile` builds comes last, since it can use up a budget alone."""
    slow = [p for p in profiles if any(step.rule.name == "compile" for step in plan(p.rules))]
    tried = [trials.of_profile(profile) for profile in profiles if profile not in slow]
    lossless = [trial for trial in tried if trial and not is_lossy(trial.candidate)]
    starts = [trial for trial in lossless[:1] if not _is_accurate(trials, trial)]  # That is auto.
    starts += filter(None, [_best(trials, lossless) or next(iter(lossless), None)])
    pruned = [_drop_rules(trials, trial) for trial in starts]
    best = _best(trials, pruned) or next(iter(pruned), None)
    base = best.candidate if best and _is_accurate(trials, best) else STOCK

    _cache(trials, base)
    quantized = _quantize(trials, base, "fp8") + (int8 := _quantize(trials, base, "int8"))
    if any(_is_accurate(trials, trial) for trial in int8):  # int4 is always coarser.
        quantized += _quantize(trials, base, "int4")
    if trials.search.setup.hardware.get("device") != "cpu":  # A CPU only emulates it, slowly.
        best = _best(trials, quantized)
        start = best.candidate if best and _is_worthwhile(trials, best, base) else base
        quantized += _quantize_attention(trials, start)
    if (best := _best(trials, quantized)) and _is_worthwhile(trials, best, base):
        _cache(trials, best.candidate)
    for profile in slow:
        trials.of_profile(profile)


def is_lossy(candidate: Candidate) -> bool:
    return any(rule_class(name).fidelity is Fidelity.LOSSY for name in candidate.rules)


def _with(candidate: Candidate, rule: str, **options: Any) -> Candidate:
    return replace(candidate, rules=candidate.rules | {rule: options})


def _without(candidate: Candidate, rule: str) -> Candidate:
    """The rules that need it go too."""
    kept: dict[str, Any] = {}
    for name, options in candidate.rules.items():  # A prerequisite always comes first.
        gone = set(candidate.rules) - set(kept)
        if name != rule and gone.isdisjoint(rule_class(name).needs):
            kept[name] = options
    return replace(candidate, rules=kept)


def _best(trials: Trials, among: Sequence[Trial | None]) -> Trial | None:
    passing = [trial for trial in among if trial and not trials.search.objection(trial)]
    return max(passing, key=lambda trial: trial.speedup or 0, default=None)


def _is_accurate(trials: Trials, trial: Trial | None) -> bool:
    return bool(trial and trial.quality and trial.quality.meets(trials.search.bound))


def _is_worthwhile(trials: Trials, trial: Trial, base: Candidate) -> bool:
    """Not if it is clearly slower than a `base` that serves."""
    rival = trials.of(base)
    if rival and trials.search.objection(rival):
        return True
    if not rival and trials.search.max_memory_bytes is not None:
        return True
    return (trial.speedup or 0) * CLEAR_GAIN >= ((rival and rival.speedup) or 1)


def _drop_rules(trials: Trials, best: Trial) -> Trial:
    """A lossless rule may slow this machine down, or fail on it."""
    for rule in reversed(best.candidate.rules):
        variants = [_without(best.candidate, rule)]
        if rule == "fuse_kernels" and rule in best.candidate.rules:
            variants.append(_with(best.candidate, rule, vae=False))
        for trial in filter(None, map(trials.of, variants)):
            to_beat = (best.speedup or 0) * CLEAR_GAIN if _is_accurate(trials, best) else 0
            if _is_accurate(trials, trial) and (trial.speedup or 0) > to_beat:
                best = trial
    return best


def _cache(trials: Trials, base: Candidate) -> None:
    steps = trials.search.setup.inputs.get("steps") or 0
    if steps < 3 or not trials.sites(_with(base, "cache_steps")).get("cache_steps"):
        return
    errors = trials.step_errors(base)
    schedules = dict.fromkeys(tuple(best_gaps(errors, share)) for share in SHARES if errors)
    _climb(trials, [_with(base, "cache_steps", **options_for(gaps)) for gaps in schedules])


def _climb(trials: Trials, ladder: Sequence[Candidate]) -> None:
    """Bisect for the boldest rung that is accurate enough. The boldest of all comes first."""
    low, high = 0, len(ladder)
    while low < high:
        middle = (low + high) // 2
        if _is_accurate(trials, trials.of(ladder[middle])):
            high = middle
        else:
            low = middle + 1
    for rung in ladder[high + 1 :: 2]:  # To step back to, if unseen inputs are harder.
        trials.of(rung)


def _quantize(trials: Trials, base: Candidate, format: str) -> list[Trial | None]:
    def attempt(**options: Any) -> Trial | None:
        return trials.of(_with(base, "quantize", format=format, **options))

    layers = trials.sites(_with(base, "quantize", format=format)).get("quantize")
    whole = attempt() if layers else None
    if not (layers and whole and whole.quality and _is_worthwhile(trials, whole, base)):
        return [whole]
    # Leaving a group unquantized may gain accuracy, or time: a small layer is slower in 8 bits.
    singles = {pattern: attempt(exclude=[pattern]) for pattern in layer_groups(layers)}
    found = [whole, *singles.values()]
    if _is_accurate(trials, whole):
        return [*found, attempt(modulation="int8"), attempt(exclude_sensitive=False)]
    errors = {
        trial.key: (trial.quality.size, pattern)
        for pattern, trial in singles.items()
        if trial and trial.quality and "quantize" in trial.candidate.rules
    }
    ranked = [pattern for _, pattern in sorted(errors.values())]
    for count in range(2, len(ranked)):
        found.append(attempt(exclude=ranked[:count]))
        if _is_accurate(trials, found[-1]):
            break
    return found


def _quantize_attention(trials: Trials, base: Candidate) -> list[Trial | None]:
    """If all of it is too coarse: early steps in 16 bits, or the outer blocks, or else both."""
    rule = "quantize_attention"
    blocks = trials.sites(_with(base, rule)).get(rule)
    whole = trials.of(_with(base, rule)) if blocks else None
    if not (blocks and whole and whole.quality and whole.quality.fp8_attentions):
        return []
    if _is_accurate(trials, whole) or not _is_worthwhile(trials, whole, base):
        return [whole]

    def attempt(first_steps: int, ends: int) -> Trial | None:
        outer = (*blocks[:ends], *blocks[len(blocks) - ends :])
        exclude = [f"^{re.escape(block)}$" for block in outer]
        return trials.of(_with(base, rule, first_steps=first_steps, exclude=exclude))

    def first_accurate(*choices: list[int]) -> Trial | None:
        tried = starmap(attempt, product(*choices))
        return next((trial for trial in tried if _is_accurate(trials, trial)), None)

    steps = trials.search.setup.inputs.get("steps") or 0
    early = sorted({min(steps // 2, 1), steps // 8, steps // 4, steps // 2} - {0})
    ends = sorted({1, len(blocks) // 8, len(blocks) // 4} - {0})
    found = [first_accurate(early, [0]), first_accurate([0], ends)]
    return found if any(found) else [first_accurate(early, ends[-1:])]


def layer_groups(paths: Sequence[str]) -> list[str]:
    """Patterns for each kind of layer across the blocks, and for the first and last block."""
    in_blocks = [found for path in paths if (found := re.fullmatch(r"(.*?\.\d+\.)(.+)", path))]
    kinds = dict.fromkeys(re.sub(r"^.*\.\d+\.(?=\w+\.\D)", "", found[2]) for found in in_blocks)
    blocks = list(dict.fromkeys(found[1] for found in in_blocks))
    ends = [f"^{re.escape(block)}" for block in (blocks[0], blocks[-1])] if blocks[1:] else []
    return [rf"\.{re.escape(kind)}$" for kind in kinds][: MAX_LAYER_GROUPS - len(ends)] + ends
