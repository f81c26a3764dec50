"""A denoising step of the text-to-image pipelines, beside stock and each block compiled."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import optpipe
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.measure.memory import PeakMemory
from optpipe.profile import load_profile
from optpipe.runs.media.inputs import parameters
from optpipe.runtime.target import denoiser_of, models_in

from .plan import Check, Job, Options, Side, Subject, Suite, Timer, sharing_weights, stock_file
from .timing import gpu_lock, relative_error, seconds, top_kernels


class Case(NamedTuple):
    model: str
    steps: int
    arguments: Mapping[str, Any] = {}
    request_steps: int | None = None
    """Of a whole request, which decodes its image, if one is timed too."""
    lossy: bool = True


_VIDEO = {"height": 480, "width": 832, "num_frames": 81}
CASES = {
    "flux": Case("random:flux-dev", 20),
    "sd3": Case("random:sd3-medium", 20),
    "pixart": Case("random:pixart-sigma", 20),
    "sdxl": Case("random:sdxl", 20, lossy=False),
    "klein": Case("random:flux2-klein-4b", 20, {"guidance_scale": 1}, 4),
    "z-image": Case("random:z-image-turbo", 8, {"guidance_scale": 0}, 9),
    "qwen-image": Case("random:qwen-image", 8),
    "wan": Case("random:wan-1.3b", 1, _VIDEO),
    "wan-a14b": Case("random:wan-a14b", 1, _VIDEO, lossy=False),
    "sana": Case("random:sana-1.6b", 10, lossy=False),
    "cogview4": Case("random:cogview4-6b", 4, lossy=False),
}


def _without(profile: str, *rules: str) -> dict[str, Any]:
    return {"extends": profile, "rules": [{rule: {"enabled": False}} for rule in rules]}


_FUSING = "simplify_blocks", "hoist_conditioning", "fuse_kernels"
GENERIC = _without("auto", *_FUSING)
LOSSY = {"fp8": ("cache_steps", "quantize_attention"), "fp8-attention": ("cache_steps",)}
"""The rules of `turbo` that each side goes without."""
FP8 = _without("turbo", *LOSSY["fp8"])


def suite(common: Options) -> Suite:
    """The lossless sides of a model share its weights, since the GPU has no room for copies."""
    options, jobs = replace(common, gpu_dtype="bfloat16"), []
    for name in options.denoisers:
        builders: dict[str, Any] = {"stock": _stock, "ours": partial(_ours, "auto"), "peer": _peer}
        if options.generic:
            builders["ours-generic"] = partial(_ours, GENERIC)
        sides = [
            Side(name, side, partial(build, options, name)) for side, build in builders.items()
        ]
        jobs.append(Job(name, 50 if name == "sdxl" else 90, sides, threads=3))
        if CASES[name].lossy:
            jobs.append(_lossy_job(options, name, "ours"))
            jobs += [_lossy_job(options, name, "ours-generic", *_FUSING)] * options.generic
    title = "Random weights, bfloat16, 1024 px or 81 frames: a step of a call, without the VAE"
    return Suite(f"{title}; peer: each block compiled", "peer", jobs)


def _lossy_job(options: Options, name: str, tier: str, *disabled: str) -> Job:
    sides = []
    for side, rules in LOSSY.items():
        profile = _without("turbo", *disabled, *rules)
        sides.append(Side(name, f"{tier}-{side}", partial(_ours, profile, options, name)))
    return Job(f"{name} {tier}-fp8", 60, sides, threads=2)


@cache
def _loaded(options: Options, name: str, in_fp8: bool) -> Any:
    pipe = optpipe.load(
        CASES[name].model,
        profile=FP8 if in_fp8 else None,
        quantize=in_fp8,
        dtype=options.dtype,
        device=options.device,
        layers=2 if options.tiny and name != "sdxl" else None,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _twin(pipe: Any) -> Any:
    pipe = copy.copy(pipe)
    for part, model in models_in(pipe).items():
        setattr(pipe, part, sharing_weights(model))
    return pipe


def _caller(options: Options, name: str, pipe: Any) -> partial[Tensor]:
    arguments = seeded_prompt(pipe, ["a lighthouse on a cliff at dusk, with gulls overhead"])
    arguments |= {"num_inference_steps": CASES[name].steps, **CASES[name].arguments}
    if options.tiny:
        small = {"height": 64, "width": 64, "num_frames": 5, "use_resolution_binning": False}
        arguments |= {key: value for key, value in small.items() if key in parameters(pipe)}
    return partial(sample, pipe, options.device, output_type="latent", **arguments)


def sample(pipe: Any, device: str, **arguments: Any) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return pipe(generator=generator, return_dict=False, **arguments)[0]


def _step_seconds(call: partial[Tensor]) -> float:
    return seconds(call) / call.keywords["num_inference_steps"]


def _peak_memory(options: Options, name: str, call: partial[Any]) -> dict[str, int]:
    """Of a first call, and of one that decodes its image too."""
    memory = PeakMemory(torch.device(options.device))
    call()
    without = memory.read()
    if "num_frames" in CASES[name].arguments:
        return without
    call(output_type="pt", num_inference_steps=2)
    return without | {f"with the VAE, {kind}": size for kind, size in memory.read().items()}


def _request_timer(name: str, call: partial[Tensor]) -> dict[str, Timer]:
    if not (steps := CASES[name].request_steps):
        return {}
    request = partial(call, output_type="pil", num_inference_steps=steps)
    for _ in range(2):  # The second captures the decoder.
        request()
    return {"request": lambda: [seconds(request)]}


def _subject(name: str, call: partial[Tensor], check: Any) -> Subject:
    kernels = partial(top_kernels, call, call.keywords["num_inference_steps"], 20)
    return Subject(
        {"step": lambda: [_step_seconds(call)], **_request_timer(name, call)}, check, kernels
    )


def _against(options: Options, name: str, call: Any, profile: Any, note: str = "") -> Check:
    error = relative_error(call(), torch.load(stock_file(name))["latents"])
    bound = load_profile(profile).tolerance.for_dtype(options.dtype).max_relative_error
    return Check(error, bound is not None and error <= bound, f"error {error:.4f}{note}")


def _stock(options: Options, name: str) -> Subject:
    call = _caller(options, name, _loaded(options, name, False))
    brief = partial(call, num_inference_steps=min(CASES[name].steps, 2))
    memory = _peak_memory(options, name, brief)
    with gpu_lock():  # Or it would spoil another worker's tuning.
        torch.save({"latents": call(), "memory": memory}, stock_file(name))
    once = (_step_seconds(call) for _ in range(2))  # It is slow, and far from the others.
    timers = {"step": lambda: list(once), **_request_timer(name, call)}
    return Subject(timers, lambda: Check(0, True), str)


def compile_each_block(pipe: Any) -> None:
    model = denoiser_of(pipe)
    if not model._repeated_blocks:  # Its class has not named them.
        model._repeated_blocks = [type(model.transformer_blocks[0]).__name__]
    model.compile_repeated_blocks()


def _peer(options: Options, name: str) -> Subject:
    pipe = _twin(_loaded(options, name, False))
    compile_each_block(pipe)
    call = _caller(options, name, pipe)
    note = f", first call {seconds(call):.1f} s"
    check = partial(_against, options, name, call, "auto", note)
    return _subject(name, call, check)


def _ours(profile: Any, options: Options, name: str) -> Subject:
    pipe = _twin(_loaded(options, name, profile not in ("auto", GENERIC)))
    applied = optpipe.optimize(pipe, profile, strict=True, keep_originals=False)
    call = _caller(options, name, pipe)
    first_calls: list[float] = []
    memory = _peak_memory(options, name, partial(_timed, first_calls, call))

    def check() -> Check:
        stock = torch.load(stock_file(name))["memory"]
        note = f", first call {first_calls[0]:.1f} s"
        note += "".join(f", {kind} {size / stock[kind]:.3f}x" for kind, size in memory.items())
        note += "".join(f", {e.note}" for e in applied.report if e.rule == "quantize_attention")
        return _against(options, name, call, profile, f"{note}, {applied.stats.captures} graphs")

    return warmed(_subject(name, call, check), applied, name, call)


def warmed(subject: Subject, applied: optpipe.Applied, name: str, call: partial[Tensor]) -> Subject:
    step = subject.timers["step"]

    @cache
    def warm_up() -> None:
        """Not before the other builds have ended, since a busy GPU needs no graph."""
        decodes = {"output_type": "pil"} if CASES[name].request_steps else {}
        applied.warmup(**call.keywords | decodes)

    def warm_step() -> list[float]:
        warm_up()
        return step()

    subject.timers["step"] = warm_step
    return subject


def _timed(times: list[float], call: partial[Tensor], **arguments: Any) -> None:
    times.append(seconds(partial(call, **arguments)))
