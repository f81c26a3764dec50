"""Whole requests within a budget, at which PyTorch's allocator is capped, beside their peers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import transformers
from accelerate import init_empty_weights
from diffusers.hooks import apply_group_offloading
from torch import Tensor

import optpipe
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.measure.memory import PeakMemory
from optpipe.runs.media.inputs import parameters

from . import steps
from .plan import Check, Job, Options, Side, Subject, Suite
from .timing import relative_error, seconds, top_kernels

_T5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
_QWEN = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
_NARROW = {"d_model": 56, "d_ff": 64, "hidden_size": 56, "intermediate_size": 64}
_AUTO: dict[str, Any] = {"extends": "auto", "rules": []}


def _t5(layers: int = 24, **sizes: int) -> Any:
    return transformers.T5EncoderModel(transformers.T5Config(**_T5 | sizes, num_layers=layers))


def _qwen(layers: int = 28, **sizes: int) -> Any:
    settings: dict[str, Any] = _QWEN | sizes | {"num_key_value_heads": 4}
    return transformers.Qwen2Model(transformers.Qwen2Config(**settings, num_hidden_layers=layers))


class Case(NamedTuple):
    denoiser: str
    steps: int
    encoder: tuple[str, Callable[..., Any]]
    """Its name in the pipeline, and its architecture at full size."""
    profile: dict[str, Any]
    gib: int | None
    """None streams every block."""
    target: str


_FLUX_T5 = "text_encoder_2", _t5
_UMT5 = "text_encoder", partial(_t5, vocab_size=256384)
CASES = {
    "flux, fp8, 8 GiB": Case("flux", 28, _FLUX_T5, steps.FP8, 8, "130 ms a step"),
    "flux, 12 GiB": Case("flux", 28, _FLUX_T5, _AUTO, 12, "220 ms a step"),
    "qwen-image, fp8, 16 GiB": Case(
        "qwen-image", 20, ("text_encoder", _qwen), steps.FP8, 16, "1.5 times the peer's time"
    ),
    "wan, all streamed": Case("wan", 4, _UMT5, _AUTO, None, "1.05 times the peer's time"),
}


def suite(common: Options) -> Suite:
    """One denoiser at a time: the host has no room for more."""
    options, jobs = replace(common, gpu_dtype="bfloat16"), []
    for name, case in CASES.items():
        if case.denoiser in options.denoisers:
            jobs.append(
                Job(name, 120, [Side(name, "ours", partial(_ours, options, case))], threads=4)
            )
            peer = _in_groups if case.denoiser == "flux" else _resident
            if case.denoiser != "flux" or case.profile is _AUTO:
                jobs.append(
                    Job(f"{name} peer", 60, [Side(name, "peer", partial(peer, options, case))])
                )
    title = "Random weights, bfloat16: a step, and a request with its text encoder and VAE"
    peers = "diffusers' streamed group offloading for FLUX, and otherwise the resident model"
    return Suite(f"{title}; peer: {peers}", "peer", jobs)


def _load(options: Options, case: Case, profile: Any) -> Any:
    pipe = optpipe.load(
        steps.CASES[case.denoiser].model,
        profile=profile,
        quantize=True,
        dtype=options.dtype,
        device=options.device,
        layers=1 if options.tiny else None,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _caller(options: Options, case: Case, pipe: Any) -> partial[Tensor]:
    arguments = seeded_prompt(pipe, ["a lighthouse on a cliff at dusk, with gulls overhead"])
    arguments |= {"num_inference_steps": case.steps, **steps.CASES[case.denoiser].arguments}
    if options.tiny:
        small = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 1}
        arguments |= {key: value for key, value in small.items() if key in parameters(pipe)}
    return partial(steps.sample, pipe, options.device, output_type="latent", **arguments)


def _timers(call: partial[Tensor]) -> dict[str, Callable[[], list[float]]]:
    return {"step": lambda: [seconds(call) / call.keywords["num_inference_steps"]]}


def _kernels(call: partial[Tensor]) -> Callable[[], str]:
    """With the copies. Where their sum is less than a step's time, the GPU waits for Python."""
    return cache(partial(top_kernels, call, call.keywords["num_inference_steps"], 20))


def _resident(options: Options, case: Case) -> Subject:
    pipe = _load(options, case, case.profile)
    applied = optpipe.optimize(pipe, case.profile, keep_originals=False)
    call = _caller(options, case, pipe)
    subject = Subject(_timers(call), lambda: Check(0, True), _kernels(call))
    return steps.warmed(subject, applied, case.denoiser, call)


def _in_groups(options: Options, case: Case) -> Subject:
    pipe = _load(options, case, "stock")
    call = partial(_caller(options, case, pipe), num_inference_steps=1 if options.tiny else 4)
    on_gpu = options.device == "cuda"
    apply_group_offloading(
        pipe.transformer, options.device, num_blocks_per_group=1, use_stream=on_gpu
    )
    call()
    PeakMemory(torch.device(options.device))  # It returns what loading took.
    return Subject(_timers(call), lambda: Check(0, True), str)


def _seeded_encoder(options: Options, build: Callable[..., Any]) -> Any:
    """Matrices of one shape share their values, and so their memory until they are pinned."""

    @cache
    def draw(shape: torch.Size) -> Tensor:
        dtype = getattr(torch, options.dtype)
        return torch.randn(shape, dtype=dtype, device=options.device).div_(50).cpu()

    with init_empty_weights(include_buffers=False):
        encoder = build(2, vocab_size=8, **_NARROW) if options.tiny else build()
    drawn = {key: draw(weight.shape).detach() for key, weight in encoder.state_dict().items()}
    encoder.load_state_dict(drawn, assign=True)
    encoder.tie_weights()
    return encoder.eval()


def _cap(options: Options, gib: int | None) -> None:
    if options.device == "cuda":
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(gib * 2**30 / total if gib else 1.0)


def _with(profile: dict[str, Any], **rule: Any) -> dict[str, Any]:
    return profile | {"rules": [*profile["rules"], rule]}


def _ours(options: Options, case: Case) -> Subject:
    rule = {"max_memory": f"{case.gib}GiB"} if case.gib else {"max_resident_blocks": 0}
    profile = _with(case.profile, offload=rule)
    encoder = _seeded_encoder(options, case.encoder[1])
    _cap(options, case.gib)
    memory = PeakMemory(torch.device(options.device))
    pipe = _load(options, case, profile)
    setattr(pipe, case.encoder[0], encoder)
    applied = optpipe.optimize(pipe, profile, strict=True)
    call = _caller(options, case, pipe)

    @torch.no_grad()
    def request(**arguments: Any) -> Tensor:
        """There is no tokenizer, so the encoder's result is not the prompt."""
        encoder(
            torch.zeros(1, 8 if options.tiny else 512, dtype=torch.int64, device=options.device)
        )
        return call(output_type="pt", **arguments).cpu()

    actual = request(num_inference_steps=2)
    call()  # Modulation is hoisted for all steps, so another count may need another kernel.
    kernels = _kernels(call)

    def check() -> Check:
        """Against the same weights and rules, resident. It comes after the timing."""
        latents, peak = call().cpu(), memory.read().get("reserved", 0) / 2**30
        note = f"peak {peak:.2f} GiB with loading, {applied.report['offload'].note}"
        note += f", {applied.stats.captures} graphs"
        if options.kernels:
            kernels()  # While it is still offloaded.
        _cap(options, None)
        applied.undo()
        pipe.register_modules(**{case.encoder[0]: None})
        pipe.to(options.device)
        with optpipe.optimize(pipe, _with(case.profile, cuda_graph={"enabled": False})):
            expected = call(output_type="pt", num_inference_steps=2).cpu()
            error = relative_error(actual, expected) + relative_error(latents, call().cpu())
        passed = not error and peak <= (case.gib or peak)
        return Check(error, passed, f"{note}; target {case.target}")

    once = (seconds(request) for _ in range(1))  # No target rests on its time.
    return Subject(_timers(call) | {"request": lambda: list(once)}, check, kernels)
