"""One run: load, optimize, call or benchmark, and save."""

import gc
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from optpipe import settings
from optpipe.engine import optimize
from optpipe.loading import load
from optpipe.profile import Profile
from optpipe.runs import Progress, Stream, benchmark, identity
from optpipe.runs.arguments import split_arguments
from optpipe.runs.folder import save_run
from optpipe.runs.inputs import Model
from optpipe.runs.kind import AnyCaller, Kind
from optpipe.runs.kinds import kind_for
from optpipe.runs.memory import PeakMemory
from optpipe.runs.record import FORMAT_VERSION, Record, Run, json_safe
from optpipe.runs.request import DEFAULT_REPEATS, Request


def load_identified(request: Request, profile: Profile) -> tuple[Any, Model]:
    source = request.source(profile)
    pipe = load(
        source,
        profile=profile,
        dtype=request.dtype,
        device=request.device,
        heads=request.heads,
        vae=request.vae,
        layers=request.layers,
    )
    if request.arguments:
        from optpipe.loading.tasks import pipeline_for

        pipe = pipeline_for(pipe, split_arguments(request.arguments))
    model = identity.identify_model(pipe, source, request)
    if model.loras:
        from optpipe.loading.lora import load_loras

        load_loras(pipe, model.loras)
    return pipe, model


def prepare(
    request: Request, profile: Profile, kind: Kind | None = None, stream: Stream | None = None
) -> AnyCaller:
    """Load the stock pipeline or model, and settle its inputs."""
    source = request.source(profile)
    kind = kind or kind_for(request, source)
    return kind.prepare(request, source, lambda: load_identified(request, profile), stream)


def execute(
    kind: Kind,
    request: Request,
    profile: Profile,
    out: Path | None,
    progress: Progress,
    stream: Stream | None = None,
) -> Run:
    start = time.perf_counter()
    caller = prepare(request, profile, kind, stream)
    timings = {"load_seconds": time.perf_counter() - start}
    dtype = caller.inputs.model.dtype
    tolerance = kind.tolerance(profile.tolerance, dtype)
    repeats = request.repeats or DEFAULT_REPEATS
    if request.against:
        benchmark.check_compiler(caller.device)

    # The optimized side goes first, so that nothing has warmed up its first call.
    memory = PeakMemory(caller.device) if request.benchmark else None
    progress(f"Applying {profile.name}")
    start = time.perf_counter()
    applied = optimize(caller.pipe, profile, keep_originals=False)
    timings["optimize_seconds"] = time.perf_counter() - start
    if memory:
        progress(f"Timing {profile.name}")
        optimize_memory = memory.read()  # Apart, since it includes weights that quantize frees.
        optimized = benchmark.measure(caller, PeakMemory(caller.device), repeats)
        outputs, timings["call_seconds"] = optimized.outputs, optimized.first_call
    else:
        progress("Generating")
        outputs, timings["call_seconds"] = caller.record()
    report, stats = applied.report, applied.stats

    summary = None
    if request.benchmark:
        if applied.can_undo:
            applied.undo()
        else:
            del caller, applied  # Two copies of the model may not fit.
            gc.collect()
            progress("Loading the stock model again")
            caller = prepare(request, profile, kind)
        rivals = benchmark.measure_rivals(caller, outputs, repeats, request.against, progress)
        sides = {**rivals, "optimized": optimized}
        summary = benchmark.summarize(kind, sides, timings["optimize_seconds"], dtype, tolerance)
        summary["optimized"]["optimize_peak_memory_bytes"] = optimize_memory
    record = Record(
        format_version=FORMAT_VERSION,
        kind=kind.name,
        created=datetime.now().astimezone().isoformat(timespec="seconds"),
        profile_name=profile.name,
        profile=profile.to_dict(),
        tolerance=tolerance,
        inputs=caller.inputs,
        versions=identity.versions(),
        hardware=identity.hardware(caller.device),
        toggles={"optimize": settings.optimization_enabled(), "triton": settings.triton_enabled()},
        report=json_safe(report),
        stats=json_safe(stats),
        timings=timings,
        benchmark=summary,
        notes=list(_notes(kind, caller, outputs)),
        cache="miss" if stats.cache_misses else "hit" if stats.cache_hits else None,
        texts=caller.texts(outputs),
    )
    return save_run(record, outputs, out)


def _notes(kind: Kind, caller: AnyCaller, outputs: Any) -> Iterator[str]:
    model = caller.inputs.model
    if model.random_weights:
        yield kind.random_warning
    if not settings.optimization_enabled():
        yield "INFERENCE_OPTIMIZE is off, so the pipeline ran stock."
    yield from caller.notes(outputs)
    if not outputs.is_finite():
        fix = " Try --dtype bfloat16 or float32." if model.dtype == "float16" else ""
        yield f"The outputs hold NaN or infinity.{fix}"
