"""The clock, and torch.compile as a rival."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from optpipe.errors import InputError
from optpipe.runtime.journal import Journal

COMPILE_WARMUP_CALLS = 3  # reduce-overhead records its graphs over the first few calls.


def now(device: torch.device | None = None) -> float:
    """Wall-clock seconds, read once `device` has done the work that is queued on it."""
    if device and device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


def check_compiler(device: torch.device) -> None:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if device.type == "cpu" and not any(map(shutil.which, names)):
        raise InputError(
            f"torch.compile needs a C++ compiler on the CPU, and '{names[0]}' was not found. "
            "Install g++, point CXX at a compiler, or leave it out: "
            "`run` without --against, or `bench --no-compile`."
        )


@contextmanager
def compiled(denoisers: Iterable[Any], vae: Any, device: torch.device) -> Iterator[None]:
    mode = "reduce-overhead" if device.type == "cuda" else "default"
    with Journal() as journal:
        journal.on_undo(torch.compiler.reset)
        for denoiser in denoisers:
            journal.set(denoiser, "forward", torch.compile(denoiser.forward, mode=mode))
        if vae is not None:
            journal.set(vae, "decode", torch.compile(vae.decode, mode=mode))
        yield
