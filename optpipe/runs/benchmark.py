"""The sides of a benchmark, as run.json has them."""

from statistics import median
from typing import Any

from optpipe.measure.memory import PeakMemory
from optpipe.measure.rounds import MIN_ROUNDS, Side, Visit, interleave, sample, speedup
from optpipe.runs import Progress
from optpipe.runs.kind import AnyCaller

Figures = dict[str, Any]


def measure(
    caller: AnyCaller, repeats: int, optimized: Any = None, warmups: int = 1
) -> tuple[Figures, Any]:
    """A side's figures and its outputs. A rival is given the outputs of the `optimized` side."""
    memory = PeakMemory(caller.device)
    first_call = caller.time()
    seconds = sample(caller.time, repeats, warmups)
    figures = {"first_call_seconds": first_call, "peak_memory_bytes": memory.read()}
    return figures | _timings(caller, seconds), caller.outputs_to_judge(optimized)


def take_turns(
    stock: AnyCaller, optimized: AnyCaller, target: float, repeats: int, progress: Progress
) -> tuple[Figures, Figures]:
    """The timings of each, with more rounds while the speed-up is within noise of `target`."""

    def in_doubt(before: Side, after: Side) -> bool:
        return speedup(before.round_seconds, after.round_seconds, target)[1]

    stock.time()  # The optimized side has had its first call.
    callers, rounds = (stock, optimized), max(repeats, MIN_ROUNDS)
    before, after = interleave(callers, lambda c: Visit(c.time()), rounds, progress, in_doubt)
    marks = {"took_turns": True, "median_before_seconds": before.seconds}
    return _timings(stock, before.round_seconds) | marks, _timings(optimized, after.round_seconds)


def _timings(caller: AnyCaller, seconds: list[float]) -> Figures:
    return {
        "median_seconds": median(seconds),
        "min_seconds": min(seconds),
        "max_seconds": max(seconds),
        "seconds": seconds,
        **caller.figures(median(seconds), len(seconds)),
    }
