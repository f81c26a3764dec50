"""The first rule that breaks a run's tolerance, and the first module whose output departs."""

import gc
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optpipe import settings
from optpipe.errors import first_line
from optpipe.measure.metrics import relative_error
from optpipe.profile import Profile
from optpipe.rules import Fidelity, Phase
from optpipe.runs import Progress, spool
from optpipe.runs.baseline import setup_of
from optpipe.runs.diff import Diff
from optpipe.runs.folder import open_run
from optpipe.runs.kinds import KINDS
from optpipe.runs.record import Run
from optpipe.runtime import ranks
from optpipe.runtime.monitor import each_warning_once
from optpipe.runtime.target import DECODER_PATH, denoisers_in, models_in
from optpipe.tune import recorders
from optpipe.tune.bench import Bench, NotUndone

ROUNDING = {"float32": 1e-4, "float16": 0.004, "bfloat16": 0.03}
"""The relative error of a module's output that is put down to rounding."""


@dataclass(frozen=True)
class Departure:
    module: str
    note: str
    """What could be observed, and so how far to trust `module`."""
    call: int | None = None
    """Counted from 1."""
    relative_error: float | None = None


@dataclass(frozen=True)
class Blame:
    rule: str | None
    """None if no rule is at fault."""
    reason: str
    passed: list[str]
    """The rules before it."""
    departure: Departure | None = None


@each_warning_once()
def blame_diff(diff: Diff, progress: Progress) -> Blame:
    try:
        return _blame(open_run(diff.many.batches[0] if diff.many else diff.optimized), progress)
    except NotUndone as error:
        return Blame(None, str(error).rstrip("."), [])


def _blame(run: Run, progress: Progress) -> Blame:
    record = run.record
    profile = setup_of(run)[1]
    if not record.toggles.get("optimize", True):
        return Blame(None, "the run was stock, since INFERENCE_OPTIMIZE was off", [])
    if ranks.world_size() > 1:
        return Blame(None, "--blame works in one process, so give it without torchrun", [])
    gc.collect()  # The diff's own copy of the model may linger.
    kind = KINDS[record.kind]
    caller = kind.stock_caller(run)
    if kind.name == "text":  # A batch of --inputs would keep only its first few logits.
        caller.use(replace(caller.inputs, seeds=None))
    bench, before = Bench(kind, caller), replace(profile, rules=())
    if failures := bench.compare(before)[0].failures(record.tolerance):
        return Blame(None, f"stock disagrees with itself: {'; '.join(failures)}", [])
    passed: list[str] = []
    with settings.switched(True, record.toggles.get("triton", True)):
        for entry, prefix in bench.prefixes(profile):
            if prefix is None:
                continue
            progress(f"Adding {entry.rule}")
            agreement = bench.compare(prefix, record.tolerance)[0]
            if failures := agreement.failures(record.tolerance):
                progress("Watching the modules")
                departure = _first_departure(bench, before, prefix)
                return Blame(entry.rule, "; ".join(failures), passed, departure)
            passed.append(entry.rule)
            before = prefix
    reason = (
        "here and now, all of them agree with stock in a first call. Look to later calls, to the "
        "machine and the versions that made this run, or to the baseline if that is a saved run"
    )
    return Blame(None, reason, passed)


def _call(bench: Bench) -> Any:
    """A language model is fed stock's tokens, so that both sides compute the same thing."""
    if bench.kind.name == "text":
        return bench.caller.follow(bench.baseline.tokens)
    return bench.caller.record()[0]


def _first_departure(bench: Bench, without: Profile, with_it: Profile) -> Departure:
    limit = ROUNDING[bench.caller.inputs.model.dtype]
    # A rule may send a fused forward back to the stock one, whose calls only stock's line up with.
    profiles = [without, with_it]
    if without.rules and all(rule.fidelity is not Fidelity.LOSSY for rule in without.rules):
        profiles.append(replace(without, rules=()))
    outputs = []
    for profile in profiles:
        with bench.applying(profile):
            outputs.append(_call(bench))
    network = _network_that_departs(bench, outputs[0], outputs[1], limit)
    if any(rule.phase >= Phase.COMPILE for rule in with_it.rules):
        return Departure(network, "A graph calls no module, so nothing deeper can be observed.")
    traces = []
    for profile, unwatched in zip(profiles, outputs, strict=True):
        try:
            with bench.applying(profile), recorders.recording(bench.caller.pipe) as trace:
                watched = _call(bench)
        except Exception as error:  # The rule's name is still worth having.
            return Departure(network, f"Its modules cannot be watched: {first_line(error)}.")
        pairs = zip(unwatched.arrays().values(), watched.arrays().values(), strict=True)
        if any(_departs(*pair, limit) for pair in pairs):
            return Departure(network, "Its outputs change when it is watched, or between calls.")
        traces.append(trace)
    modules = sum(len(list(net.modules())) for net in models_in(bench.caller.pipe).values())
    suspect = traces.pop(1)
    references = list(zip(("without the rule", "in stock"), traces, strict=False))
    if len(references) > 1 and _first_to_depart(traces[1], traces[0], limit):
        references.pop()  # An earlier rule departs from stock, and would be taken for this one.
    name, reference = max(references, key=lambda pair: len(_comparable(pair[1], suspect)))
    seen = (
        f"Of {modules} modules, {len(_comparable(reference, suspect))} are called alike with the "
        f"rule and {name}; the rest cannot be observed."
    )
    if found := _first_to_depart(reference, suspect, limit):
        return replace(found, note=f"{found.note} {seen}".lstrip())
    return Departure(network, f"No module departs in its first {recorders.MAX_CALLS} calls. {seen}")


def _departs(expected: np.ndarray, found: np.ndarray, limit: float) -> bool:
    with np.errstate(all="ignore"):
        return not all(
            np.array_equal(*pair, equal_nan=True) or relative_error(*pair) <= limit
            for pair in zip(spool.pieces(expected), spool.pieces(found), strict=True)
        )


def _network_that_departs(bench: Bench, without: Any, with_it: Any, limit: float) -> str:
    expected, found = (getattr(side, "latents", None) for side in (without, with_it))
    if expected is not None and found is not None and not _departs(expected, found, limit):
        return DECODER_PATH
    return " or ".join(denoisers_in(bench.caller.pipe)) or next(iter(models_in(bench.caller.pipe)))


def _comparable(reference: recorders.Trace, suspect: recorders.Trace) -> set[str]:
    """The calls of a module that is hoisted or skipped do not line up."""
    return {path for path, count in suspect.counts.items() if reference.counts[path] == count}


def _first_to_depart(
    reference: recorders.Trace, suspect: recorders.Trace, limit: float
) -> Departure | None:
    comparable = _comparable(reference, suspect)
    agreeing: set[tuple[str, int]] = set()
    for (path, number), call in suspect.calls.items():
        expected = reference.calls.get((path, number)) if path in comparable else None
        if expected is None or (error := recorders.distance(expected.output, call.output)) is None:
            continue
        if error <= limit:
            agreeing.add((path, number))
            continue
        inherited, note = recorders.distance(expected.input, call.input), ""
        if inherited is not None and inherited > limit:
            since = _last_upstream(suspect, agreeing, call)
            note = f"Its input has departed already, so the cause lies before it{since}."
        elif inherited is not None:
            note = "Its first input still agrees."
        return Departure(path, note, number, error)
    return None


def _last_upstream(
    trace: recorders.Trace, agreeing: set[tuple[str, int]], call: recorders.Call
) -> str:
    """A side branch, such as the conditioning, agrees wherever the fault is. Its shape differs."""
    for (path, number), earlier in reversed(list(trace.calls.items())[: call.returned_before]):
        alike = earlier.output and call.input and earlier.output.shape == call.input.shape
        if alike and (path, number) in agreeing:
            return f", and probably after call {number} of {path}, the last to agree upstream"
    return ""
