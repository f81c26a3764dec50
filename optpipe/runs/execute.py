"""One run: load, optimize, call or benchmark, and save."""

import gc
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

from optpipe import settings
from optpipe.engine import optimize
from optpipe.measure import timing
from optpipe.measure.memory import PeakMemory
from optpipe.measure.rounds import sample
from optpipe.profile import Profile
from optpipe.runs import Progress, Stream, all_ranks, identity
from optpipe.runs.benchmark import Figures, measure, take_turns
from optpipe.runs.folder import save_run
from optpipe.runs.kind import AnyCaller, Kind
from optpipe.runs.kinds import kind_for
from optpipe.runs.record import Record, Run, json_safe
from optpipe.runs.request import DEFAULT_REPEATS, Request
from optpipe.runs.subject import load_identified, loads_as_stock, offloading_notes
from optpipe.runtime import ranks


def prepare(
    request: Request,
    profile: Profile,
    kind: Kind | None = None,
    stream: Stream | None = None,
    stock: bool = True,
) -> AnyCaller:
    """Load the pipeline or model, and settle its inputs. Unless `stock`, it may be quantized."""
    source = request.source(profile)
    kind = kind or kind_for(request, source)
    return kind.prepare(request, source, lambda: load_identified(request, profile, stock), stream)


class Trial:
    """A model with a profile applied, and what has been measured of it."""

    def __init__(
        self,
        kind: Kind,
        request: Request,
        profile: Profile,
        load: Callable[[bool], AnyCaller],
        progress: Progress,
    ) -> None:
        """`load` is told whether the model must be stock."""
        self.kind, self.request, self.profile = kind, request, profile
        self._load_stock, self._progress = partial(load, True), progress
        self._repeats = request.repeats or DEFAULT_REPEATS
        self._stock_timings: Figures = {}
        """Those that are taken before stock has the memory to itself."""
        self._stock_notes: list[str] = []
        calls_stock = bool(request.min_speedup) and (
            all_ranks.is_first() or all_ranks.computes_together(profile)
        )
        if calls_stock and not loads_as_stock(request, profile):
            self._call_stock(self._load_stock())
            calls_stock = False
            gc.collect()
        start = timing.now()
        self.caller = load(False)
        device = self.caller.device
        self.timings = {"load_seconds": timing.now(device) - start}
        self._dtype = self.caller.inputs.model.dtype
        self._tolerance = kind.tolerance(profile.tolerance, self._dtype)
        self._machine = identity.versions(), identity.hardware(device)
        self._summary: dict[str, Any] | None = None
        self.second: Run | None = None
        if request.against:
            timing.check_compiler(device)
        if calls_stock:
            self._call_stock(self.caller)

        memory = PeakMemory(device) if request.benchmark else None
        progress(f"Applying {profile.name}")
        start = timing.now(device)
        self._applied: Any = optimize(self.caller.pipe, profile, keep_originals=False)
        self.timings |= {"optimize_seconds": timing.now(device) - start, "call_seconds": 0.0}
        # Apart from the calls', since it includes weights that quantize frees.
        self._optimize_memory = memory and memory.read()

    def _call_stock(self, stock: AnyCaller) -> None:
        self._progress("Calling stock before optimizing")
        memory = PeakMemory(stock.device)
        stock.time()
        if ranks.world_size() > 1 or not memory.has_room_for_twin() or offloading_notes(stock.pipe):
            seconds = sample(stock.time, self._repeats)
            self._stock_timings = {"median_before_seconds": median(seconds)}

    def time_optimized(self) -> Any:
        """Its outputs. Unless there is a gate, this side goes first, so its first call is cold."""
        self._progress(f"Timing {self.profile.name}")
        side, outputs = self._optimized = measure(self.caller, self._repeats)
        self.timings["call_seconds"] = side["first_call_seconds"]
        side["first_call_seconds"] += self.timings["optimize_seconds"]
        side["optimize_peak_memory_bytes"] = self._optimize_memory
        return outputs

    def make_second_request(self) -> None:
        """For a gate. A rule may keep something stale, which only another request can show."""
        if not self.request.compares_with_stock:
            return
        self._progress("Making a second request")
        first = self.caller.inputs
        self.caller.use(self.kind.second_inputs(self.caller, self.request))
        outputs = self.caller.record()[0]
        self.second = Run(Path(), self.record(outputs), outputs)
        self.caller.use(first)

    def time_rivals(self) -> None:
        """Ends a benchmark, if there is one. The model is stock afterwards."""
        if not self.request.benchmark:
            return
        optimized, outputs = self._optimized
        twin, earlier = None, self._stock_timings
        self._progress("Loading the stock model again")
        if (target := self.request.min_speedup) and not earlier:
            twin = self._load_stock()
            earlier, ours = take_turns(twin, self.caller, target, self._repeats, self._progress)
            optimized |= ours
        # Undoing would be quicker, but would keep whatever a faulty rule did for good.
        self._applied = SimpleNamespace(report=self._applied.report, stats=self._applied.stats)
        inputs = self.caller.inputs
        del self.caller  # Two copies of the model may not fit.
        gc.collect()
        self.caller = caller = twin or self._load_stock()
        caller.use(inputs)  # They name an export, where stock's name its original.
        self._stock_notes = offloading_notes(caller.pipe)
        self._progress("Timing stock")
        stock, expected = measure(caller, 1 if twin else self._repeats, outputs)
        stock |= earlier
        baseline = self.kind.baseline_for(caller, Run(Path(), self.record(), outputs), expected)

        def judged(side: Figures, found: Any, reference: Any = expected) -> Figures:
            agreement = self.kind.agreement(reference, found, self._dtype)
            return {
                **side,
                "speedup": stock["median_seconds"] / side["median_seconds"],
                **{name: getattr(agreement.worst, name) for name in self.kind.measures},
                "identical": agreement.identical,
                "failures": agreement.failures(self._tolerance),
            }

        self._summary = {"stock": judged(stock, expected)}
        if self.request.against:
            self._progress("Timing torch.compile, whose first call can take minutes")
            with caller.compiled():
                compiled = measure(caller, self._repeats, outputs, timing.COMPILE_WARMUP_CALLS)
            self._summary["compile"] = judged(*compiled)
        self._summary["optimized"] = judged(optimized, outputs, baseline)

    def record(self, outputs: Any = None) -> Record:
        caller, report, stats = self.caller, self._applied.report, self._applied.stats
        switches = {
            "optimize": settings.optimization_enabled(),
            "triton": settings.triton_enabled(),
        }
        return Record(
            format_version=self.kind.format_version_for(caller.inputs),
            kind=self.kind.name,
            created=datetime.now().astimezone().isoformat(timespec="seconds"),
            profile_name=self.profile.name,
            profile=self.profile.to_dict(),
            tolerance=self._tolerance,
            inputs=caller.inputs,
            versions=self._machine[0],
            hardware=self._machine[1],
            toggles=switches,
            report=json_safe(report),
            tiers=report.tiers,
            stats=json_safe(stats),
            timings=dict(self.timings),
            benchmark=self._summary,
            notes=[*_notes(self.kind, caller, outputs), *self._stock_notes] if outputs else [],
            cache="miss" if stats.cache_misses else "hit" if stats.cache_hits else None,
            texts=caller.texts(outputs) if outputs else None,
        )


def execute(
    kind: Kind,
    request: Request,
    profile: Profile,
    out: Path | None,
    progress: Progress,
    stream: Stream | None = None,
) -> Run:
    """Under torchrun every rank makes the same calls, and the first one saves."""
    trial = Trial(
        kind, request, profile, partial(prepare, request, profile, kind, stream), progress
    )
    if request.benchmark:
        outputs = trial.time_optimized()
    else:
        progress("Generating")
        outputs, trial.timings["call_seconds"] = trial.caller.record()
    trial.make_second_request()
    trial.time_rivals()
    record = trial.record(outputs)
    folder = save_run(record, outputs, out).folder if all_ranks.is_first() else Path()
    folder = Path(os.fsdecode(all_ranks.from_first(os.fsencode(folder))))
    return Run(folder, record, outputs, trial.second)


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
