"""Choosing between ways to compute one result: by measurement, once for each card and shape."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from optpipe import settings
from optpipe.atomic import write_atomically
from optpipe.kernels.dispatch import power_of_two_above, triton

Candidate = Callable[[Tensor], Any]
"""Given the weights, which timing replaces with copies. Only its result may be written to."""

ROW_BUCKETS = 64, 16384  # Rows are rounded up to a power of two in this range.
MARGIN = 0.98  # A later candidate must be this much faster to count.
_LAUNCHES, _ROUNDS = 12, 3
_CYCLES_PER_SECOND = 2e9

_chosen: dict[tuple[Any, ...], str] = {}
_loaded: set[tuple[Any, ...]] = set()


def run_fastest(site: str, rows: int, weights: Tensor, candidates: Mapping[str, Candidate]) -> Any:
    """`site` describes everything but the number of rows. The library's candidate comes first."""
    if not weights.is_cuda:  # Triton's interpreter is there to test our kernels.
        return [*candidates.values()][-1](weights)
    bucket = min(max(power_of_two_above(rows), ROW_BUCKETS[0]), ROW_BUCKETS[1])
    key = site, weights.dtype, weights.device, *candidates
    if (name := _chosen.get((key, bucket))) is None:
        with torch.cuda.device(weights.device):
            if torch.cuda.is_current_stream_capturing():
                return next(iter(candidates.values()))(weights)
            if key not in _loaded:  # All at once, so that no later size waits for the compiler.
                for candidate in candidates.values():
                    candidate(weights)
                _loaded.add(key)
            question = f"{site}, {weights.dtype}, {bucket} rows: {', '.join(candidates)}"
            name = _chosen[key, bucket] = _choose(question, weights, candidates)
    return candidates[name](weights)


def _choose(question: str, weights: Tensor, candidates: Mapping[str, Candidate]) -> str:
    card = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    digest = hashlib.sha256(f"{card} {question} {_kernels_digest()}".encode()).hexdigest()
    file = settings.cache_dir() / "kernels" / f"{digest[:32]}.txt"
    with suppress(OSError, ValueError):
        if (name := file.read_text("utf-8").partition("\n")[0]) in candidates:
            return name

    copies = cycle(_cold_copies(weights))
    seconds = {
        name: time_on_device(partial(lambda run: run(next(copies)), candidate))
        for name, candidate in candidates.items()
    }
    library = next(iter(seconds))
    fastest = min(seconds, key=seconds.__getitem__)
    name = fastest if seconds[fastest] < MARGIN * seconds[library] else library
    timings = [f"{time * 1e6:9.1f} us  {candidate}" for candidate, time in seconds.items()]
    with suppress(OSError):  # The next process will measure again.
        write_atomically(file, "\n".join([name, card, question, *timings, ""]).encode())
    return name


@cache
def _kernels_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _cold_copies(weights: Tensor) -> list[Tensor]:
    """Enough to overflow the L2 cache: in a model, a layer's weights come from main memory."""
    cache_size = torch.cuda.get_device_properties(weights.device).L2_cache_size
    return [weights, *(weights.clone() for _ in range(min(cache_size // weights.nbytes, 11)))]


def time_on_device(run: Callable[[], Any]) -> float:
    """Seconds a call. The card spins while calls are queued, so Python's time does not count."""
    started = perf_counter()
    run()
    spin = int(2 * _LAUNCHES * min(perf_counter() - started, 1e-3) * _CYCLES_PER_SECOND)
    seconds = []
    for _ in range(_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(spin)
        start.record()
        for _ in range(_LAUNCHES):
            run()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1e3 / _LAUNCHES)
    return min(seconds)
