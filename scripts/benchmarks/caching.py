"""Whole calls with skipped steps, beside what a user can assemble from other libraries.

FLUX's peer needs cache-dit and torchao. It skips the very steps that `turbo` does.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import optpipe
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.profile import load_profile
from optpipe.rules.cache_steps import CacheSteps

from .plan import Check, Job, Options, Side, Subject, Suite
from .steps import CASES, sample
from .timing import relative_error, seconds

STEPS = 28
CACHED = {"extends": "auto", "rules": ["cache_steps"]}


def suite(common: Options) -> Suite:
    options = replace(common, gpu_dtype="bfloat16")
    builders: dict[str, dict[str, Any]] = {
        "flux": {"ours-turbo": partial(_ours, "turbo"), "peer": _assembled},
        "sdxl": {"ours": partial(_ours, "auto"), "ours-cached": partial(_ours, CACHED)},
    }
    jobs = [
        Job(
            f"{name} {side}",
            90,
            [Side(name, side, partial(_subject, build, options, name))],
            threads=3,
        )
        for name in builders.keys() & set(options.denoisers)
        for side, build in builders[name].items()
    ]
    title = f"Random weights, bfloat16, 1024 px: a call of {STEPS} steps, without the VAE"
    return Suite(f"{title}; peer: cache-dit, compiled blocks and torchao's fp8", "peer", jobs)


def _subject(build: Any, options: Options, name: str) -> Subject:
    layers = 2 if options.tiny and name != "sdxl" else None
    where = {"dtype": options.dtype, "device": options.device}
    pipe = optpipe.load(CASES[name].model, layers=layers, **where)  # type: ignore[arg-type]
    pipe.set_progress_bar_config(disable=True)
    arguments = seeded_prompt(pipe, ["a lighthouse on a cliff at dusk, with gulls overhead"])
    arguments |= {"height": 64, "width": 64} if options.tiny else {}
    call = partial(
        sample, pipe, options.device, output_type="latent", num_inference_steps=STEPS, **arguments
    )
    expected = call()
    describe = build(pipe)
    first = seconds(call)
    call()  # It captures.

    def check() -> Check:
        error = relative_error(call(), expected)
        bound = load_profile("turbo").tolerance.max_relative_error or 0
        return Check(
            error, error <= bound, f"error {error:.4f}, first call {first:.1f} s{describe()}"
        )

    return Subject({"call": lambda: [seconds(call)]}, check, str)


def _ours(profile: Any, pipe: Any) -> Any:
    applied = optpipe.optimize(pipe, profile, strict=True, keep_originals=False)
    return lambda: "".join(f", {e.note}" for e in applied.report if e.rule == "cache_steps")


def _assembled(pipe: Any) -> Any:
    import cache_dit
    from torchao import quantization

    computed = CacheSteps(protect_layout=False).as_schedule().computed(STEPS)
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1,
        max_warmup_steps=1,
        steps_computation_mask=[int(step in computed) for step in range(STEPS)],
        steps_computation_policy="static",
    )
    calibrator = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=1)
    cache_dit.enable_cache(pipe, cache_config=config, calibrator_config=calibrator)
    if pipe.device.type == "cuda":  # torchao has no fp8 matmul for a CPU.
        fp8 = quantization.Float8DynamicActivationFloat8WeightConfig(
            granularity=quantization.PerRow()
        )
        quantization.quantize_(pipe.transformer, fp8)
    pipe.transformer.compile_repeated_blocks()
    return lambda: f", skipped {STEPS - len(computed)} of {STEPS} steps"
