"""A language model's `generate` in 16, 8 and 4 bits, beside stock and the compiled static cache."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch

import optpipe
from optpipe.families.registry import RANDOM, find_preset
from optpipe.measure.memory import PeakMemory
from optpipe.profile import Profile, load_profile
from optpipe.runs.text import speed
from optpipe.runs.text.calling import TextCaller
from optpipe.runs.text.inputs import TextInputs
from optpipe.runs.text.metrics import compare
from optpipe.runs.text.outputs import TextOutputs

from .plan import Check, Job, Options, Side, Subject, Suite, Timer, sharing_weights, stock_file
from .timing import seconds, top_kernels

PROFILES = {"ours": "llm_fast", "ours-int8": "llm_int8", "ours-int4": "llm_int4"}


class Case(NamedTuple):
    model: str = "random:llama-2-7b"
    layers: int | None = None
    batch: int = 1
    prompt: int = 16
    dtype: str = "float16"
    sides: tuple[str, ...] = ("peer", *PROFILES)


_dense = partial(Case, "random:qwen3-8b", dtype="bfloat16")
_mixture = partial(Case, "random:qwen3-30b-a3b", dtype="bfloat16")
CASES = {
    "llama-7b": Case(),
    "llama-7b-batch-8": Case(batch=8),
    "llama-7b-long": Case(prompt=2048),
    "llama-70b-4-layers": Case("random:llama-2-70b", layers=4),
    "qwen3-8b": _dense(),
    "qwen3-8b-prompt-200": _dense(prompt=200, sides=("ours",)),
    "qwen3-8b-batch-8": _dense(batch=8),
    "qwen3-30b-12-layers": _mixture(layers=12),
    "qwen3-30b-12-layers-batch-8": _mixture(layers=12, batch=8),
    "qwen3-30b": _mixture(sides=("peer", "ours")),
    "qwen3-30b-batch-8": _mixture(batch=8, sides=("peer", "ours")),
    "qwen3-30b-int8": _mixture(sides=("ours-int8",)),  # With stock, too large for an H100.
}
_open_contexts = ExitStack()


def suite(common: Options) -> Suite:
    """The 16-bit sides of a model share its weights, since the GPU has no room for copies."""
    builders: dict[str, Any] = {side: partial(_ours, profile) for side, profile in PROFILES.items()}
    workers: dict[str, list[Side]] = defaultdict(list)
    # In this order, so that no side's memory counts against stock's, or the peer's against ours.
    for side, build in {"stock": _stock, **builders, "peer": _peer}.items():
        for name in common.llamas:
            case = CASES[name]
            if side in ("stock", *case.sides):
                weights = side.partition("-")[2] or "16-bit"
                worker = f"{case.model}, {case.layers or 'all'} layers, {weights}"
                options = replace(common, gpu_dtype=case.dtype)
                workers[worker].append(Side(name, side, partial(build, options, name)))
    jobs = [Job(job, 90, sides, _empty_triton_cache, threads=3) for job, sides in workers.items()]
    title = "Random weights, Qwen3 in bfloat16, 128 greedy tokens; peer: compiled static cache"
    return Suite(title, "peer", jobs)


def _empty_triton_cache() -> None:
    os.environ["TRITON_CACHE_DIR"] = _open_contexts.enter_context(tempfile.TemporaryDirectory())


@cache
def _loaded(options: Options, model: str, layers: int | None, profile: str) -> Any:
    if options.tiny:
        family, preset = find_preset(model)
        family.presets[model.removeprefix(RANDOM)] = replace(preset, config=family.tiny)
        layers = None
    how: dict[str, Any] = {"profile": profile, "quantize": profile != "llm_fast", "layers": layers}
    return optpipe.load(model, dtype=options.dtype, device=options.device, **how)


@cache
def _optimized(options: Options, model: str, layers: int | None, profile: str) -> tuple[Any, ...]:
    """One for all of a model's cases, as a server would have."""
    twin = sharing_weights(_loaded(options, model, layers, profile))
    return twin, optpipe.optimize(twin, profile, strict=True, keep_originals=False)


def _caller(options: Options, case: Case, model: Any) -> TextCaller:
    shape = case.batch, case.prompt
    tokens = np.random.default_rng(0).integers(1, model.config.vocab_size, shape).tolist()
    inputs = TextInputs(
        cast(Any, None), None, tokens, case.batch, max_new_tokens=3 if options.tiny else 128,
        temperature=0, seed=0, stop_tokens=[],
    )  # fmt: skip
    return TextCaller(model, inputs, tokenizer=None)


def _stock(options: Options, name: str) -> Subject:
    case = CASES[name]
    caller = _caller(options, case, _loaded(options, case.model, case.layers, "llm_fast"))
    memory, outputs = PeakMemory(caller.device), caller.record()[0]
    saved = {key: torch.from_numpy(getattr(outputs, key)) for key in ("tokens", "logits")}
    torch.save(saved | {"memory": next(iter(memory.read().values()))}, stock_file(name))
    once = (caller.time() for _ in range(1))  # It is slow, and far from the others.
    return Subject({"call": lambda: list(once)}, lambda: Check(0, True), lambda: "")


def _peer(options: Options, name: str) -> Subject:
    case = CASES[name]
    twin = sharing_weights(_loaded(options, case.model, case.layers, "llm_fast"))
    caller = _caller(options, case, twin)
    _open_contexts.enter_context(caller.compiled())
    check = _checker(options, name, caller, load_profile("llm_fast"), caller.time())
    return Subject(_timers(caller), check, lambda: "")


def _ours(profile: str, options: Options, name: str) -> Subject:
    case = CASES[name]
    source = options, case.model, case.layers, profile
    _loaded(*source)
    first_call = seconds(partial(_optimized, *source))
    model, applied = _optimized(*source)
    caller = _caller(options, case, model)
    compared = _checker(options, name, caller, load_profile(profile), first_call + caller.time())

    def check() -> Check:
        found, prefill = compared(), applied.report["preallocate_cache"].note or "eager prefill"
        return replace(found, note=f"{found.note}, {prefill}")

    return Subject(_timers(caller), check, partial(top_kernels, caller.time))


def _timers(caller: TextCaller) -> dict[str, Timer]:
    """The peer compiles only its steps, so its first token is stock's."""
    prefill = TextCaller(caller.pipe, replace(caller.inputs, max_new_tokens=1), tokenizer=None)
    prefill.time()
    return {"call": lambda: [caller.time()], "first token": lambda: [prefill.time()]}


def _checker(
    options: Options, name: str, caller: TextCaller, profile: Profile, first_call: float
) -> Callable[[], Check]:
    """The error is the KL divergence from stock, on stock's tokens."""
    memory = PeakMemory(caller.device)
    caller.time()
    peak = next(iter(memory.read().values()))

    def check() -> Check:
        saved = torch.load(stock_file(name))
        stock = TextOutputs(saved["tokens"].numpy(), saved["logits"].numpy(), choices=1)
        found = compare(stock, caller.follow(stock.tokens), options.dtype)
        step_bytes = speed.figures(caller.pipe, caller.inputs, 0, 0)["bytes_per_step"]
        note = f"first call {first_call:.1f} s, memory {peak / saved['memory']:.3f}x, "
        note += f"KL {found.worst.kl:.1e}, top-1 {found.worst.top1:.3f}, {step_bytes:,} B a step"
        tolerance = profile.tolerance.for_logits(options.dtype)
        return Check(found.worst.kl, not found.failures(tolerance), note)

    return check
