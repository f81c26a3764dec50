"""Decoding a clip or an image with the VAE alone, beside stock."""

import copy
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import optpipe
from optpipe.families.declaration import import_class
from optpipe.measure.memory import PeakMemory
from optpipe.profile import Tolerance

from .plan import Check, Job, Options, Side, Subject, Suite
from .timing import relative_error, seconds, top_kernels


class Case(NamedTuple):
    kind: str
    latents: tuple[int, ...]
    """Channels, frames if it has them, height and width."""
    dtype: str = "bfloat16"


CASES = {
    "wan-bfloat16": Case("AutoencoderKLWan", (16, 21, 60, 104)),
    "wan-float32": Case("AutoencoderKLWan", (16, 21, 60, 104), "float32"),
    "qwen-image-vae": Case("AutoencoderKLQwenImage", (16, 1, 128, 128)),
    "flux2-vae": Case("AutoencoderKLFlux2", (32, 128, 128)),
}


def suite(options: Options) -> Suite:
    """In one process, so that first calls have the GPU to themselves."""
    sides = [
        Side(name, side, partial(build, options, case))
        for name, case in CASES.items()
        for side, build in (("stock", _stock), ("ours", _ours))
    ]
    title = (
        "Random weights, bfloat16 unless named: 81 frames of 480 x 832, or 1024 px"
        "; float32 convolutions are TF32"
    )
    return Suite(title, "stock", [Job("vae", 30, sides, threads=2)])


@cache
def _loaded(options: Options, case: Case) -> tuple[Any, Tensor]:
    torch.manual_seed(0)
    channels, *sizes = case.latents
    narrow = {"base_dim": 8} if len(sizes) == 3 else {"block_out_channels": (32,) * 4}
    with torch.device(options.device):
        vae = import_class(case.kind)(**narrow if options.tiny else {}).eval()
        latents = torch.randn(1, channels, *(min(n, 2) if options.tiny else n for n in sizes))
    dtype = getattr(torch, case.dtype)
    return vae.to(dtype), latents.to(dtype)


def _decode(vae: Any, latents: Tensor) -> Tensor:
    return vae.decode(latents).sample


def _first_call(vae: Any, latents: Tensor) -> tuple[Tensor, float, dict[str, int]]:
    """Its output, its seconds, and its peak memory beyond what was held before."""
    memory, outputs = PeakMemory(latents.device), []
    before = memory.read()
    time = seconds(lambda: outputs.append(_decode(vae, latents)))
    return outputs[0], time, {kind: size - before[kind] for kind, size in memory.read().items()}


@cache
def _baseline(options: Options, case: Case) -> tuple[Tensor, float, dict[str, int]]:
    return _first_call(*_loaded(options, case))


def _stock(options: Options, case: Case) -> Subject:
    _, time, memory = _baseline(options, case)
    sizes = (f"{kind} {size / 2**30:.2f} GiB" for kind, size in memory.items())
    check = Check(0, True, ", ".join([f"first call {time:.1f} s", *sizes]))
    call = partial(_decode, *_loaded(options, case))
    return Subject({"decode": lambda: [seconds(call)]}, lambda: check, str)


def _ours(options: Options, case: Case) -> Subject:
    expected, _, stock_memory = _baseline(options, case)
    vae, latents = copy.deepcopy(_loaded(options, case))
    applied = optpipe.optimize(vae, {"rules": ["fuse_kernels"]}, strict=True)
    output, time, memory = _first_call(vae, latents)
    error = relative_error(output, expected)
    is_tf32 = case.dtype == "float32" and options.device == "cuda"  # It has float16's 10 bits.
    bound = Tolerance().for_dtype("float16" if is_tf32 else case.dtype).max_relative_error
    notes = [f"error {error:.4f}", f"first call {time:.1f} s"]
    notes += (f"{kind} {size / max(stock_memory[kind], 1):.2f}x" for kind, size in memory.items())

    def check() -> Check:
        is_fused = bool(applied.report["fuse_kernels"].sites) and not applied.stats.fallbacks
        passed = is_fused and bound is not None and error <= bound
        return Check(error, passed, ", ".join([*notes, *applied.stats.reasons]))

    call = partial(_decode, vae, latents)
    return Subject({"decode": lambda: [seconds(call)]}, check, partial(top_kernels, call))
