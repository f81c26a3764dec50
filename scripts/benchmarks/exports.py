"""FLUX.1 in fp8: the memory and the time to quantize it while loading, and to read its export."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

import optpipe
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.measure.memory import PeakMemory

from .plan import Check, Job, Options, Side, Subject, Suite
from .timing import gpu_lock, relative_error

MAX_SHARE = 1.15
"""The most GPU memory that loading may take, over the export's size on disk."""
PROFILE = {"rules": ["concat_qkv", "fuse_kernels", {"quantize": {"modulation": "int8"}}]}


def suite(options: Options) -> Suite:
    side = Side("flux-fp8", "ours", partial(_ours, options))
    title = f"{'The video demo' if options.tiny else 'FLUX.1, random weights'}, exported in fp8"
    return Suite(title, "stock", [Job("exports", 60, [side], threads=8)])


def _latents(pipe: Any, options: Options) -> torch.Tensor:
    optpipe.optimize(pipe, PROFILE)
    pipe.set_progress_bar_config(disable=True)
    call = {"prompt": "a", "num_frames": 5} if options.tiny else seeded_prompt(pipe, ["a cat"])
    call |= dict.fromkeys(("height", "width"), 32 if options.tiny else 512)
    generator = torch.Generator().manual_seed(0)
    return pipe(**call, num_inference_steps=2, generator=generator, output_type="latent")[0].cpu()


def _measured(options: Options, source: object, **arguments: Any) -> tuple[Any, int, float]:
    """The pipeline, the most memory that loading it added, and the seconds."""
    memory = PeakMemory(torch.device(options.device))
    before, start = max(memory.read().values()), perf_counter()
    pipe = optpipe.load(str(source), device=options.device, **arguments)
    return pipe, max(memory.read().values()) - before, perf_counter() - start


def _ours(options: Options) -> Subject:
    source, dtype = ("demo-video", None) if options.tiny else ("random:flux-dev", "bfloat16")
    folder = Path(tempfile.mkdtemp())
    try:
        with gpu_lock():
            how = {"profile": PROFILE, "quantize": True, "dtype": dtype}
            pipe, quantizing, quantizing_seconds = _measured(options, source, **how)
            expected, start = _latents(pipe, options), perf_counter()
            optpipe.export(pipe, folder)
            saving_seconds = perf_counter() - start
            del pipe
            pipe, loading, loading_seconds = _measured(options, folder)
            found = _latents(pipe, options)
        size = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    finally:
        shutil.rmtree(folder)
    note = (
        f"{size / 2**30:.2f} GiB on disk, saved in {saving_seconds:.1f} s; quantizing while "
        f"loading {quantizing / size:.3f}x that in {quantizing_seconds:.1f} s; loading the export "
        f"{loading / size:.3f}x in {loading_seconds:.1f} s"
    )
    fits = options.tiny or loading <= MAX_SHARE * size
    check = Check(relative_error(found, expected), fits and torch.equal(found, expected), note)
    return Subject({}, lambda: check, str)
