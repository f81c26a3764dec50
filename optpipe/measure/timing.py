"""Timing the optimized pipeline, the stock one and torch.compile in one process."""

import os
import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from optpipe.errors import InputError
from optpipe.measure.memory import PeakMemory
from optpipe.measure.timed import Timed
from optpipe.runtime.journal import Journal

WARMUP_CALLS = 1
COMPILE_WARMUP_CALLS = 3  # reduce-overhead records its graphs over the first few calls.


@dataclass(frozen=True)
class Measurement:
    first_call: float
    seconds: list[float]
    peak_memory: dict[str, int]
    figures: dict[str, Any]
    outputs: Any

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def time_calls(
    caller: Timed, repeats: int, warmups: int = WARMUP_CALLS
) -> tuple[float, list[float]]:
    """The seconds of the first call, and of each timed one."""
    first_call = caller.time()
    for _ in range(warmups):
        caller.time()
    return first_call, [caller.time() for _ in range(repeats)]


def measure(
    caller: Timed,
    memory: PeakMemory,
    repeats: int,
    optimized: Any = None,
    warmups: int = WARMUP_CALLS,
) -> Measurement:
    """A rival is given the outputs of the `optimized` side."""
    first_call, seconds = time_calls(caller, repeats, warmups)
    peak_memory = memory.read()
    figures = caller.figures(statistics.median(seconds), repeats)
    return Measurement(
        first_call, seconds, peak_memory, figures, caller.outputs_to_judge(optimized)
    )


def measure_rival(caller: Timed, optimized: Any, repeats: int) -> Measurement:
    return measure(caller, PeakMemory(caller.device), repeats, optimized)


def measure_compiled(caller: Timed, optimized: Any, repeats: int) -> Measurement:
    memory = PeakMemory(caller.device)
    with caller.compiled():
        return measure(caller, memory, repeats, optimized, COMPILE_WARMUP_CALLS)


def check_compiler(device: torch.device) -> None:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if device.type == "cpu" and not any(map(shutil.which, names)):
        raise InputError(
            f"--against compile needs a C++ compiler on the CPU, and '{names[0]}' was not found. "
            "Install g++, point CXX at a compiler, or leave the flag out."
        )


@contextmanager
def compiled(denoiser: Any, vae: Any, device: torch.device) -> Iterator[None]:
    mode = "reduce-overhead" if device.type == "cuda" else "default"
    journal = Journal()
    try:
        journal.set(denoiser, "forward", torch.compile(denoiser.forward, mode=mode))
        if vae is not None:
            journal.set(vae, "decode", torch.compile(vae.decode, mode=mode))
        yield
    finally:
        journal.undo()
        torch.compiler.reset()
