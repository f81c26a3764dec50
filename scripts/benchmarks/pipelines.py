"""Whole pipelines in 16 bits and in fp8, beside stock and torch.compile."""

import copy
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch

import optpipe
from optpipe.measure.memory import PeakMemory
from optpipe.measure.timing import COMPILE_WARMUP_CALLS
from optpipe.profile import Tolerance, load_profile
from optpipe.runs.baseline import NoiseTape, without_tf32
from optpipe.runs.media.calling import Caller
from optpipe.runs.media.metrics import compare
from optpipe.runs.record import Outputs

from .dit import against, keep_compiled, load_caller, time_images
from .plan import Check, Job, Options, Side, Subject, Suite
from .timing import gpu_lock, top_kernels


class Case(NamedTuple):
    model: str
    batch: int
    family: str
    with_fp8: bool
    dtype: str = "float16"


CASES = {
    "dit": Case("random:dit-xl-2-256", 1, "dit", with_fp8=True),
    "dit-batch-8": Case("random:dit-xl-2-256", 8, "dit", with_fp8=False),
    "dit-512": Case("random:dit-xl-2-512", 1, "dit", with_fp8=False),
    "3b": Case("random:large-dit-3b", 1, "large_dit", with_fp8=True, dtype="bfloat16"),
    "7b": Case("random:large-dit-7b", 1, "large_dit", with_fp8=True, dtype="bfloat16"),
}


def suite(common: Options) -> Suite:
    jobs = []
    for name in common.pipelines:
        case = CASES[name]
        options = replace(common, gpu_dtype=case.dtype)
        rivals = [Side(name, "peer", partial(_peer, options, case))]
        rivals.append(Side(name, "stock", partial(_stock, options, case)))
        jobs.append(Job(f"{name} peer", 100, rivals, threads=2))
        for side, profile in [("ours", "fast"), ("ours-fp8", "turbo")][: 1 + case.with_fp8]:
            build = partial(_ours, options, case, f"{case.family}_{profile}")
            jobs.append(Job(f"{name} {side}", 60, [Side(name, side, build)], threads=2))
    title = (
        "Random weights, 25 steps, guidance 4, to PIL images; Large-DiT in bfloat16 on a GPU"
        "; peer: reduce-overhead"
    )
    return Suite(title, "peer", jobs)


@cache
def _loaded(options: Options, case: Case) -> Caller:
    return load_caller(options, case.model, case.batch)


def _stock(options: Options, case: Case) -> Subject:
    caller = _loaded(options, case)
    timers = {"call": lambda: [caller.time()]}
    return Subject(timers, lambda: Check(0, True), lambda: "")


def _peer(options: Options, case: Case) -> Subject:
    stock = _loaded(options, case)
    expected, twin = stock.record()[0], copy.copy(stock.pipe)
    twin.transformer, twin.vae = copy.copy(twin.transformer), copy.copy(twin.vae)  # Same weights.
    caller = Caller(twin, stock.inputs)
    keep_compiled(caller)
    for _ in range(COMPILE_WARMUP_CALLS):
        caller.time()
    check = partial(against, expected, caller, Tolerance().for_dtype(options.dtype))
    return Subject({"call": partial(time_images, caller)}, check, lambda: "")


def _ours(options: Options, case: Case, name: str) -> Subject:
    caller, profile = _loaded(options, case), load_profile(name)
    memory = PeakMemory(caller.device)
    with (tape := NoiseTape()):
        stock = caller.record()[0]
    stock_memory = memory.read()
    exact = None if "turbo" in name else _in_float32(caller, tape)

    applied = optpipe.optimize(caller.pipe, profile, strict=True, keep_originals=False)
    memory = PeakMemory(caller.device)
    caller.time()
    notes = [f"{kind} {size / stock_memory[kind]:.2f}x" for kind, size in memory.read().items()]

    def check() -> Check:
        found = against(stock, caller, profile.tolerance.for_dtype(options.dtype))
        if exact:
            ours, theirs = (
                compare(exact, o).worst.latent_error for o in (caller.record()[0], stock)
            )
            notes.append(f"from float32 {ours:.5f}, stock {theirs:.5f}")
        passed = found.passed and not applied.stats.fallbacks
        return Check(found.error, passed, ", ".join([found.note, *notes]))

    profiled = partial(top_kernels, caller.time)
    return Subject({"call": partial(time_images, caller)}, check, profiled)


def _in_float32(caller: Caller, tape: NoiseTape) -> Outputs:
    """With the same weights and noise. One worker at a time has room for it."""
    dtype, tape.playing = caller.pipe.dtype, True
    with gpu_lock(), without_tf32():
        caller.pipe.to(torch.float32)
        with tape:
            outputs = caller.record()[0]
        caller.pipe.to(dtype)
        torch.cuda.empty_cache()
    return outputs
