"""What a run records of its timings."""

from typing import Any

from optpipe.measure.timing import Measurement
from optpipe.profile import Tolerance
from optpipe.runs.kind import Kind


def summarize(
    kind: Kind,
    sides: dict[str, Measurement],
    baseline: Any,
    optimize_seconds: float,
    dtype: str,
    tolerance: Tolerance,
) -> dict[str, Any]:
    """The `benchmark` entry of run.json. `baseline` judges the optimized side."""
    stock = sides["stock"]
    summary = {}
    for name, side in sides.items():
        expected = baseline if name == "optimized" else stock.outputs
        agreement, distance = kind.agreement(expected, side.outputs, dtype)
        summary[name] = {
            "first_call_seconds": side.first_call + (name == "optimized") * optimize_seconds,
            "median_seconds": side.median,
            "min_seconds": min(side.seconds),
            "max_seconds": max(side.seconds),
            "seconds": side.seconds,
            "peak_memory_bytes": side.peak_memory,
            "speedup": stock.median / side.median,
            **side.figures,
            **distance,
            "identical": agreement.identical,
            "failures": agreement.failures(tolerance),
        }
    return summary
