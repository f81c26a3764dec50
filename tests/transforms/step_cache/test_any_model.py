"""Step caching around a model's own forward, in many pipelines."""

import pytest
import torch
from diffusers import FirstBlockCacheConfig, FlowMatchEulerDiscreteScheduler

import optpipe
from optpipe.transforms.step_cache.forecast import Forecast
from tests.support.calls import assert_agrees, count_calls, distance
from tests.support.forecasts import count_passes, forecast_with_hooks
from tests.support.zoo_pipelines import PIPELINES

STEPS, SKIPPED = 9, (3, 5, 7)
NAMES = [
    "Flux2Klein",
    "ZImage",
    "QwenImage",
    "Wan",
    "Sana",
    "CogView4",
    "HunyuanDiT",
    "CogVideoX",
    "LTXVideo",
]


def caching(pipe, *rules, **options):
    profile = {"rules": [{"cache_steps": options}, *rules]}
    return optpipe.optimize(pipe, profile, strict=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("options", [{}, {"threshold": 1e9}], ids=["fixed", "gated"])
def test_it_makes_the_estimate_that_hooks_on_stock_make(name, options):
    build, call = PIPELINES[name]
    stock, pipe = build(), build()
    exact = call(stock, steps=STEPS)
    forecast_with_hooks(stock.transformer, SKIPPED, STEPS, count_passes(stock, call))
    expected = call(stock, steps=STEPS)
    assert distance(expected, exact) > 1e-3
    with caching(pipe, interval=2, **options) as applied:
        for _ in range(1 if options else 2):
            assert_agrees(call(pipe, steps=STEPS), expected)
        assert applied.report["cache_steps"].note == "latest call: skipped 3 of 9 steps"
    assert torch.equal(call(pipe, steps=STEPS), exact)


def count_runs(block):
    """Of a layer inside it, which a skipped step never reaches."""
    runs = []
    block.attn1.register_forward_hook(lambda *_: runs.append(1))
    return runs


@pytest.mark.usefixtures("no_fused_blocks")
def test_each_expert_computes_two_steps_before_it_skips():
    build, call = PIPELINES["Wan22"]
    pipe = build()
    runs = [count_runs(model.blocks[1]) for model in (pipe.transformer, pipe.transformer_2)]
    call(pipe, steps=12)
    first, second = (len(some) // 2 for some in runs)
    assert min(first, second) >= 4
    applied = caching(pipe, interval=2)
    for some in runs:
        some.clear()
    call(pipe, steps=12)
    skips = len(range(3, first, 2)), len(range(2, second - 1, 2))
    assert [len(some) // 2 for some in runs] == [first - skips[0], second - skips[1]]
    assert f"skipped {sum(skips)} of 12" in applied.report["cache_steps"].note


def test_a_controlnet_still_steers_skipped_steps():
    build, call = PIPELINES["SanaControlNet"]
    pipe = build()
    exact, unsteered = (call(pipe, controlnet_conditioning_scale=s) for s in (1.0, 0.0))
    applied = caching(pipe)
    assert 0 < distance(call(pipe), exact) < distance(unsteered, exact) / 2
    assert "skipped 2 of 8" in applied.report["cache_steps"].note


@pytest.mark.parametrize(("threshold", "skipped"), [(1e-9, 0), (1e9, 4)])
def test_a_threshold_decides(threshold, skipped):
    build, call = PIPELINES["QwenImage"]
    applied = caching(pipe := build(), threshold=threshold)
    call(pipe)
    assert f"skipped {skipped} of 8" in applied.report["cache_steps"].note


def test_a_prompt_that_a_callback_changes_starts_its_estimate_again(monkeypatch):
    def change(pipe, step, timestep, tensors):
        return {"prompt_embeds": tensors["prompt_embeds"] + (step == 2)}

    build, call = PIPELINES["Wan"]
    pipe, kept = build(), count_calls(monkeypatch, Forecast, "_learn")
    caching(pipe)
    options = {"callback_on_step_end_tensor_inputs": ["prompt_embeds"], "guidance_scale": 1}
    call(pipe, callback_on_step_end=change, **options)
    assert [step for _, step, *_ in kept] == [0, 1, 2, 3, 4, 6, 7]


def test_timesteps_that_are_equal_in_16_bits_are_two_steps():
    build, call = PIPELINES["QwenImage"]
    pipe = build().to(torch.bfloat16)
    pipe.scheduler = FlowMatchEulerDiscreteScheduler(shift=100.0)
    applied = caching(pipe, interval=2)
    call(pipe, steps=12, true_cfg_scale=1)
    assert len(pipe.scheduler.timesteps.bfloat16().unique()) < 12
    assert "skipped 4 of 12" in applied.report["cache_steps"].note


@pytest.mark.usefixtures("no_fused_blocks")
def test_a_pass_whose_processor_keeps_a_result_is_not_skipped():
    """Self-attention guidance reads the attention maps of the latest pass."""
    build, call = PIPELINES["Wan"]
    attention = (pipe := build()).transformer.blocks[0].attn1

    class Keeping(type(attention.processor)):
        def __call__(self, *args, **kwargs):
            self.latest = super().__call__(*args, **kwargs)
            return self.latest

    attention.set_processor(Keeping())
    exact, applied = call(pipe), caching(pipe)
    assert_agrees(call(pipe), exact)
    assert "skipped 0 of 8 steps; transformer keeps results" in applied.report["cache_steps"].note


@pytest.mark.usefixtures("no_fused_blocks")
def test_it_gives_way_to_a_cache_of_diffusers():
    build, call = PIPELINES["QwenImage"]
    stock, pipe = build(), build()
    applied = caching(pipe)
    for each in (stock, pipe):
        each.transformer.enable_cache(FirstBlockCacheConfig(threshold=0.05))
    assert torch.equal(call(pipe), call(stock))
    assert "a cache of diffusers" in applied.report["cache_steps"].note


@pytest.mark.usefixtures("no_fused_blocks")
def test_another_threads_build_changes_nothing(monkeypatch):
    build, call = PIPELINES["Wan"]
    caching(pipe := build())
    expected = call(pipe)
    # Newer releases have a flag for each thread.
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True, raising=False)
    assert torch.equal(call(pipe), expected)


@pytest.mark.usefixtures("traced_only", "no_fused_blocks")
@pytest.mark.parametrize("rule", [{"compile_blocks": {"cpu": True}}, {"compile": {"blocks": True}}])
def test_compiled_blocks_are_skipped_as_stock_ones_are(rule):
    build, call = PIPELINES["Wan"]
    with caching(pipe := build(), threshold=1e9):
        expected = call(pipe)
    applied = caching(pipe, rule, threshold=1e9)
    assert_agrees(call(pipe), expected)
    assert applied.stats.compiles == 1


def test_turbo_means_fp8_and_step_caching():
    build, call = PIPELINES["CogView4"]
    applied = optpipe.optimize(pipe := build(), "turbo")
    call(pipe)
    assert applied.report["quantize"].sites
    assert "skipped 2 of 8" in applied.report["cache_steps"].note
