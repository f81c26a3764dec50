"""What each rule of a profile is worth."""

from dataclasses import replace
from datetime import datetime

from optpipe.measure.rounds import interleave, method, saving
from optpipe.profile import Profile
from optpipe.runs import Progress
from optpipe.runs.execute import prepare
from optpipe.runs.kind import Kind
from optpipe.runs.request import Request
from optpipe.runtime.monitor import each_warning_once
from optpipe.tune.bench import Bench, quality_of
from optpipe.tune.records import FORMAT_VERSION, Explanation, Step


@each_warning_once()
def explain(
    kind: Kind, request: Request, profile: Profile, rounds: int, progress: Progress
) -> Explanation:
    bench = Bench(kind, prepare(request, profile, kind))
    setup, prefixes = bench.setup(), bench.prefixes(profile)
    tolerance = kind.tolerance(profile.tolerance, setup.dtype)
    measured = {entry.rule: prefix for entry, prefix in prefixes if prefix}
    compared = {}
    for rule, so_far in measured.items():
        progress(f"Adding {rule}")
        compared[rule] = bench.compare(so_far, tolerance)
    subjects = [replace(profile, rules=()), *measured.values()]
    stock, *others = interleave(subjects, bench.visit, rounds, progress)
    sides = dict(zip(measured, others, strict=True))

    steps, before, error_before = [], stock, 0.0
    for entry, prefix in prefixes:
        if prefix is None:
            steps.append(Step(entry.rule, entry.note))
            continue
        side, (agreement, fallbacks) = sides[entry.rule], compared[entry.rule]
        quality = quality_of(agreement)
        step = Step(
            rule=entry.rule,
            note="; ".join(filter(None, [entry.note, fallbacks and f"slower path: {fallbacks}"])),
            side=side,
            seconds_saved=saving(before.round_seconds, side.round_seconds),
            bytes_saved=saving(before.round_bytes, side.round_bytes),
            quality=quality,
            error_added=None if quality.error is None else quality.error - error_before,
            failures=agreement.failures(tolerance),
        )
        steps.append(step)
        before, error_before = side, quality.error or 0.0
    return Explanation(
        format_version=FORMAT_VERSION,
        created=datetime.now().astimezone().isoformat(timespec="seconds"),
        setup=setup,
        profile_name=profile.name,
        profile=profile.to_dict(),
        method=method(rounds),
        stock=stock,
        steps=steps,
        optimized=before,
        seconds_saved=saving(stock.round_seconds, before.round_seconds),
    )
