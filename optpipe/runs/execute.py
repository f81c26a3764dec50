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
from optpipe.runs import Progress, benchmark, identity
from optpipe.runs.calling import Caller
from optpipe.runs.folder import Run, save_run
from optpipe.runs.inputs import Inputs, resolve_inputs
from optpipe.runs.labels import class_names
from optpipe.runs.memory import PeakMemory
from optpipe.runs.record import FORMAT_VERSION, RANDOM_WEIGHTS, Outputs, Record, json_safe
from optpipe.runs.request import DEFAULT_REPEATS, Request


def prepare(request: Request, profile: Profile) -> Caller:
    """Load the stock pipeline and settle its inputs."""
    source = request.model or profile.model or "demo"
    pipe = load(
        source,
        profile=profile,
        dtype=request.dtype,
        device=request.device,
        heads=request.heads,
        vae=request.vae,
    )
    # None shows the bar on a terminal only.
    pipe.set_progress_bar_config(disable=request.benchmark or None, leave=False)
    model = identity.identify_model(pipe, source, request)
    return Caller(pipe, resolve_inputs(request, pipe, model))


def execute(request: Request, profile: Profile, out: Path | None, progress: Progress) -> Run:
    start = time.perf_counter()
    caller = prepare(request, profile)
    timings = {"load_seconds": time.perf_counter() - start}
    tolerance = profile.tolerance.for_dtype(caller.inputs.model.dtype)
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
            caller = prepare(request, profile)
        rivals = benchmark.measure_rivals(caller, repeats, request.against, progress)
        sides = {**rivals, "optimized": optimized}
        summary = benchmark.summarize(sides, timings["optimize_seconds"], tolerance)
        summary["optimized"]["optimize_peak_memory_bytes"] = optimize_memory
    record = Record(
        format_version=FORMAT_VERSION,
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
        notes=list(_notes(caller.pipe, caller.inputs, outputs)),
        cache="miss" if stats.cache_misses else "hit" if stats.cache_hits else None,
    )
    return save_run(record, outputs, out)


def _notes(pipe: Any, inputs: Inputs, outputs: Outputs) -> Iterator[str]:
    if inputs.model.random_weights:
        yield RANDOM_WEIGHTS
    if not settings.optimization_enabled():
        yield "INFERENCE_OPTIMIZE is off, so the pipeline ran stock."
    if named := set(class_names(pipe).values()):
        for label in sorted(set(inputs.labels or ()) - named):
            yield f"Label {label} is not one of the {len(named)} classes that this model names."
    if not outputs.is_finite():
        fix = " Try --dtype bfloat16 or float32." if inputs.model.dtype == "float16" else ""
        yield f"The outputs hold NaN or infinity.{fix}"
