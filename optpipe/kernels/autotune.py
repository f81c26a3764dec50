"""Autotuning: timing the candidates for a result, once for each GPU and shape."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache, partial, wraps
from itertools import cycle
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from optpipe import settings
from optpipe.atomic import write_atomically
from optpipe.kernels.dispatch import power_of_two_above, triton

ROW_BUCKETS = 64, 16384  # Rows are rounded up to a power of two in this range.
MARGIN = 0.98  # Ours must be this much faster than the library to count.
_LAUNCHES, _ROUNDS = 12, 3
_CYCLES_PER_SECOND = 2e9
_MAX_PLANS = 4096

Candidate = Callable[..., Any]
"""Takes weights, which timing replaces with copies, and then the rest. It changes none of them."""

_built: set[tuple[str, torch.device]] = set()


class Autotuner:
    """Candidates for one result, on arguments of one shape. The library's comes first."""

    def __init__(self, site: str, rows: int, candidates: Mapping[str, Candidate]) -> None:
        self.site = f"{site}: {', '.join(candidates)}"
        """All that matters of the arguments but their number of rows."""
        self.rows = min(max(power_of_two_above(rows), ROW_BUCKETS[0]), ROW_BUCKETS[1])
        self.candidates = candidates
        self._winner: Candidate | None = None

    def __call__(self, weights: Tensor, *rest: Any) -> Any:
        return self.choose(weights, *rest)(weights, *rest)

    def choose(self, weights: Tensor, *rest: Any) -> Candidate:
        return self._winner or self._decide(weights, *rest)

    def _decide(self, weights: Tensor, *rest: Any) -> Candidate:
        library, *ours = self.candidates.values()
        if not weights.is_cuda or not ours:  # Triton's interpreter is there to test our kernels.
            return ours[-1] if ours else library
        with torch.cuda.device(weights.device):
            if torch.cuda.is_current_stream_capturing():
                return library
            if (self.site, weights.device) not in _built:
                # Now, so that no later size waits for the compiler.
                for candidate in self.candidates.values():
                    candidate(weights, *rest)
                _built.add((self.site, weights.device))
            self._winner = self.candidates[self.recall_or_measure(weights, *rest)]
        return self._winner

    def recall_or_measure(self, weights: Tensor, *rest: Any) -> str:
        compiler = f"Triton {triton.__version__}" if triton else "no Triton"
        versions = f"torch {torch.__version__}, {compiler}, {_kernels_digest()}"
        question = f"{torch.cuda.get_device_name()}, {versions}\n{self.rows} rows, {self.site}"
        digest = hashlib.sha256(question.encode()).hexdigest()[:32]
        file = settings.cache_dir() / "kernels" / f"{digest}.txt"
        with suppress(OSError, ValueError):
            if (name := file.read_text("utf-8").partition("\n")[0]) in self.candidates:
                return name

        copies = cycle(_cold_copies(weights))
        seconds = {
            name: time_on_device(
                partial(lambda candidate: candidate(next(copies), *rest), candidate)
            )
            for name, candidate in self.candidates.items()
        }
        library, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
        winner = fastest if seconds[fastest] < MARGIN * seconds[library] else library
        timings = [f"{time * 1e6:9.1f} us  {name}" for name, time in seconds.items()]
        with suppress(OSError):  # The next process will measure again.
            write_atomically(file, "\n".join([winner, question, *timings, ""]).encode())
        return winner


def per_layout(plan: Callable[..., Autotuner]) -> Callable[..., Autotuner]:
    """Remember `plan`'s result by its arguments' shapes, strides and types, to spare the host."""
    plans: dict[Hashable, Autotuner] = {}

    @wraps(plan)
    def remembered(*args: Any) -> Autotuner:
        key = _layouts(args)
        if (autotuner := plans.get(key)) is None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            autotuner = plans[key] = plan(*args)
        return autotuner

    return remembered


def _layouts(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_layouts, value)) if isinstance(value, list | tuple) else value


@cache
def _kernels_digest() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


def _cold_copies(weights: Tensor) -> list[Tensor]:
    """Enough to overflow the L2 cache: in a model, a layer's weights come from main memory."""
    cache_size = torch.cuda.get_device_properties(weights.device).L2_cache_size
    return [weights, *(weights.clone() for _ in range(min(cache_size // weights.nbytes, 11)))]


def time_on_device(run: Callable[[], Any]) -> float:
    """Seconds a call. The GPU spins while calls are queued, so Python's time does not count."""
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
