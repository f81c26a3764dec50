"""DiT-XL/2 from a warm cache: its first image beside torch.compile's, its pace beside dit_fast."""

import copy
import cProfile
import io
import os
import pstats
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, cast

import optpipe
from optpipe.measure.rounds import sample
from optpipe.measure.timing import compiled
from optpipe.profile import ProfileSource, Tolerance
from optpipe.runs.media.calling import Caller
from optpipe.runs.media.inputs import Inputs
from optpipe.runs.media.metrics import compare
from optpipe.runs.record import Outputs

from .plan import Check, Job, Options, Side, Subject, Suite, describe, our_name, profile_without
from .timing import seconds, top_kernels

EARLY = 100
"""Loading is quick, but at the back of the queue it could miss the deadline."""
_open_contexts = ExitStack()


def suite(options: Options) -> Suite:
    load = partial(_load_ahead, options)
    jobs = [Job("dit_fast's kernels", 25, setup=partial(_fill_caches, options, "dit_fast"))]
    for without in options.variants:
        name, profile = our_name(without), profile_without("dit_static", without)
        sides = [Side("dit", name, partial(_warm_start, options, profile), late=True)]
        if not without:
            sides.append(Side("dit", "dit_fast", partial(_dit_fast, options), late=True))
        fill = partial(_fill_caches, options, profile)
        jobs.append(Job(f"dit {name}, cold", 170, setup=fill, threads=4, fresh=True))
        jobs.append(Job(f"dit {name}, loading", EARLY, sides, load, threads=2, fresh=True))
    peer = Side("dit", "compiled", partial(_compiled_start, options), late=True)
    # Both have as many threads, which are part of Inductor's key on a CPU.
    jobs.append(Job("dit compiled, cold", 100, setup=partial(_compile, options), threads=4))
    load_peer = partial(_callers, options)
    jobs.append(Job("dit compiled, loading", EARLY, [peer], load_peer, threads=4, fresh=True))
    if options.kernels:
        side = Side("dit start", "cProfile", partial(_profiled_start, options), late=True)
        jobs.append(Job("dit cProfile, loading", EARLY, [side], load, threads=2, fresh=True))
    model = "The demo DiT, 2 steps" if options.tiny else "DiT-XL/2-256, random weights, 25 steps"
    return Suite(f"{model}, one label, guidance 4, to a PIL image", "dit_fast", jobs)


def load_caller(options: Options, model: str, batch: int = 1) -> Caller:
    source, steps = ("demo", 2) if options.tiny else (model, 25)
    pipe = optpipe.load(source, dtype=options.dtype, device=options.device)
    pipe.set_progress_bar_config(disable=True)
    unnamed = cast(Any, None)  # Only run folders need the model's identity.
    inputs = Inputs(
        unnamed, steps, seed=0, batch=batch, guidance=4.0, size=None,
        labels=list(range(batch)), label_names=None, prompts=None,
    )  # fmt: skip
    return Caller(pipe, inputs)


@cache
def _callers(options: Options) -> tuple[Caller, Caller]:
    """Of two equal pipelines: one for dit_static, and one for stock and then dit_fast."""
    caller = load_caller(options, "random:dit-xl-2-256")
    return caller, Caller(copy.deepcopy(caller.pipe), caller.inputs)


@cache
def _stock_outputs(options: Options) -> Outputs:
    return _callers(options)[1].record()[0]


def _load_ahead(options: Options) -> None:
    os.environ["CXX"] = "none-for-a-warm-start"  # A miss fails at once, instead of building.
    _callers(options)


def _fill_caches(options: Options, profile: ProfileSource) -> None:
    _first_image(_callers(options)[0], profile)


def _first_image(caller: Caller, profile: ProfileSource) -> optpipe.Applied:
    applied = optpipe.optimize(caller.pipe, profile)
    caller.time()
    return applied


def _warm_start(options: Options, profile: ProfileSource) -> Subject:
    caller, handles = _callers(options)[0], []
    first_image = seconds(lambda: handles.append(_first_image(caller, profile)))

    def check() -> Check:
        stats, outputs = handles[0].stats, _against_stock(options, caller)
        is_warm = stats.cache_hits > 0 and stats.cache_misses == stats.fallbacks == 0
        note = (
            f"first image in {first_image:.2f} s; {stats.cache_hits} hits, "
            f"{stats.cache_misses} misses, {describe(handles[0])}; {outputs.note}"
        )
        return Check(outputs.error, outputs.passed and is_warm, note)

    return Subject(
        {"image": partial(time_images, caller)}, check, partial(top_kernels, caller.time)
    )


def keep_compiled(caller: Caller) -> None:
    """For as long as the worker lives."""
    _open_contexts.enter_context(
        compiled([caller.pipe.transformer], caller.pipe.vae, caller.device)
    )


def _compile(options: Options) -> None:
    caller = _callers(options)[0]
    keep_compiled(caller)
    caller.time()


def _compiled_start(options: Options) -> Subject:
    first_image = seconds(partial(_compile, options))

    def check() -> Check:
        from torch._dynamo.utils import counters

        hits, misses = (counters["inductor"][f"fxgraph_cache_{kind}"] for kind in ("hit", "miss"))
        outputs = _against_stock(options, _callers(options)[0])
        note = f"first image in {first_image:.2f} s; {hits} hits, {misses} misses; {outputs.note}"
        return Check(outputs.error, outputs.passed and hits > 0 and not misses, note)

    return Subject({}, check, str)


def _dit_fast(options: Options) -> Subject:
    _stock_outputs(options)  # While the pipeline is still stock.
    caller = _callers(options)[1]
    _first_image(caller, "dit_fast")
    check = partial(_against_stock, options, caller)
    return Subject(
        {"image": partial(time_images, caller)}, check, partial(top_kernels, caller.time)
    )


def _profiled_start(options: Options) -> Subject:
    caller, text = _callers(options)[0], io.StringIO()
    with cProfile.Profile() as profiler:
        _first_image(caller, "dit_static")
    pstats.Stats(profiler, stream=text).sort_stats("cumulative").print_stats(30)
    return Subject({}, partial(_against_stock, options, caller), text.getvalue)


def time_images(caller: Caller) -> list[float]:
    return sample(caller.time, 3, warmups=0)


def _against_stock(options: Options, caller: Caller) -> Check:
    return against(_stock_outputs(options), caller, Tolerance().for_dtype(options.dtype))


def against(stock: Outputs, caller: Caller, tolerance: Tolerance) -> Check:
    agreement = compare(stock, caller.record()[0])
    failures = agreement.failures(tolerance)
    assert agreement.worst.latent_error is not None
    return Check(agreement.worst.latent_error, not failures, f"{agreement.worst.psnr:.1f} dB")
