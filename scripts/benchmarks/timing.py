"""Timers, the profiler, and the lock that keeps workers off the GPU while one tunes a kernel."""

import fcntl
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from optpipe.measure.timing import now

Run = Callable[[], Any]
_has_the_gpu = ContextVar("has_the_gpu", default=False)


def _gpu() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_initialized() else None


@contextmanager
def gpu_lock() -> Iterator[None]:
    """A file lock, which a killed worker gives up. It may be nested."""
    with Path(tempfile.gettempdir(), "optpipe-benchmarks.lock").open("a") as file:
        if not _has_the_gpu.get():
            fcntl.flock(file, fcntl.LOCK_EX)
        outer = _has_the_gpu.set(True)
        try:
            yield
            now(_gpu())  # Queued work ends within the lock.
        finally:
            _has_the_gpu.reset(outer)
            fcntl.flock(file, fcntl.LOCK_UN)


def tune_in_turns() -> None:
    """Make Inductor and optpipe hold the lock whenever they time a kernel."""
    from optpipe.kernels import autotune

    benchmarker: Any = import_module("torch._inductor.runtime.benchmarking").benchmarker
    benchmarker.benchmark_gpu = gpu_lock()(benchmarker.benchmark_gpu)
    time_on_device = autotune.time_on_device

    def in_turn(run: Run) -> float:
        with gpu_lock():
            return time_on_device(run)

    autotune.time_on_device = in_turn


def warm_up(run: Run) -> None:
    run()
    with gpu_lock():  # torch.compile records its CUDA graphs over the next calls.
        for _ in range(3):
            run()


def seconds(run: Run, calls: int = 1) -> float:
    """Wall clock for each of some calls made back to back, until the device is done."""
    start = now(_gpu())
    for _ in range(calls):
        run()
    return (now(_gpu()) - start) / calls


def device_seconds(replay: Run, replays: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(replays):  # The queue is full, and the clocks are up, when timing starts.
        replay()
    start.record()
    for _ in range(replays):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / replays


def relative_error(actual: Tensor, expected: Tensor) -> float:
    expected = expected.float()
    return float((actual.float() - expected).norm() / expected.norm())


def top_kernels(run: Run, calls: int = 1, rows: int = 16) -> str:
    """Where a call's time goes, if `run` makes that many. On the CPU, by operator."""
    on_gpu = torch.cuda.is_initialized()
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    run()  # A check may have made it capture again.
    with profile(activities=[activity]) as profiler, gpu_lock():
        run()
    clock = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    events = [(getattr(e, clock) / calls, e.count / calls, e.key) for e in profiler.key_averages()]
    kernels = sorted((event for event in events if event[0]), reverse=True)
    total = sum(us for us, _, _ in kernels), sum(count for _, count, _ in kernels), "in all"
    return "\n".join(
        f"{us:10.1f} us {count:6g} x {name[:110]}" for us, count, name in [total, *kernels[:rows]]
    )
