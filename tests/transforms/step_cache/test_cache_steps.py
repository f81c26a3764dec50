"""Skipping steps: against diffusers' own cache, hooks on stock, and the trained demo model."""

import random
from functools import partial
from itertools import accumulate

import diffusers
import diffusers.callbacks
import pytest
import torch

import optpipe
from optpipe.families.flux.fused import FusedFlux
from optpipe.rules.cache_steps import CacheSteps
from optpipe.runtime.target import denoiser_of
from optpipe.transforms.step_cache import clock
from optpipe.transforms.step_cache.forecast import Forecast
from optpipe.transforms.step_cache.schedule import computed_steps
from tests.support import unets
from tests.support.calls import assert_agrees, count_calls, distance, generate
from tests.support.forecasts import forecast_with_hooks
from tests.support.models import tiny_large_dit, tiny_pipeline
from tests.support.text_to_image import (
    paint,
    prompt_for,
    tiny_flux,
    tiny_pixart,
    tiny_sd3,
    with_controlnet,
)

FAMILIES = {
    "dit": (tiny_pipeline, generate),
    "flux": (tiny_flux, paint),
    "sd3": (tiny_sd3, paint),
    "pixart": (tiny_pixart, paint),
}


def caching(pipe, strict=True, **options):
    profile = {"extends": "auto", "rules": [{"cache_steps": options}]}
    return optpipe.optimize(pipe, profile, strict=strict)


@pytest.mark.parametrize("family", [*FAMILIES, "sdxl"])
def test_a_fixed_schedule_skips_its_steps_and_keeps_nothing_between_calls(device, family):
    build, call = FAMILIES.get(family, (unets.tiny_sdxl, unets.paint))
    pipe, oracle = build().to(device), build().to(device)
    stock = call(pipe, steps=10)
    is_multistep = isinstance(pipe.scheduler, diffusers.DPMSolverMultistepScheduler)
    assert is_multistep == (family == "pixart")
    forecast_with_hooks(
        denoiser_of(oracle), {2, 3, 5, 6, 8}, 10, full_gain=0.5 if is_multistep else 1
    )
    applied = caching(pipe, interval=3, first_steps=2)
    first = call(pipe, steps=10)
    assert_agrees(first, call(oracle, steps=10))
    assert distance(first, stock) > 1e-3
    call(pipe, steps=3, seed=1)
    assert torch.equal(call(pipe, steps=10), first)
    assert "skipped 5 of 10 steps" in applied.report["cache_steps"].note
    assert ("whole loop" in applied.report["cuda_graph"].note) == (family == "dit")


def test_a_fixed_schedule_reads_only_the_first_timestep(device, monkeypatch):
    """Each reading would wait for the GPU."""
    caching(pipe := tiny_flux().to(device))
    readings = count_calls(monkeypatch, clock, "tree_leaves")
    paint(pipe, steps=8)
    assert len(readings) == 1


@pytest.mark.parametrize(("options", "more"), [({}, {7, 9}), ({"protect_layout": False}, set())])
def test_the_default_computes_the_steps_that_settle_the_layout(options, more):
    assert set(CacheSteps(**options).as_schedule().computed(25)) == {1, *range(0, 25, 2)} | more


def test_a_listed_schedule_computes_its_steps(device, monkeypatch):
    caching(pipe := tiny_sd3().to(device), schedule=[1, 1, 2, 3], first_steps=2, last_steps=0)
    computed = count_calls(monkeypatch, Forecast, "_learn")
    paint(pipe, steps=7)
    assert [step for _, step, *_ in computed] == [0, 1, 2, 4]


@pytest.mark.parametrize("seed", range(20))
def test_a_listed_schedule_keeps_its_share_at_any_length(seed):
    chance = random.Random(seed)
    gaps = tuple(chance.randint(1, 5) for _ in range(chance.randint(1, 15)))
    assert sorted(computed_steps(gaps, sum(gaps))) == [0, *accumulate(gaps[:-1])]
    for steps in range(1, 60):
        found = computed_steps(gaps, steps)
        assert 0 in found and max(found) < steps
        assert len(found) == max(round(steps * len(gaps) / sum(gaps)), 1)


@pytest.mark.parametrize("build, call", [*FAMILIES.values(), (tiny_large_dit, generate)])
def test_a_threshold_that_nothing_passes_gives_stock_results(device, build, call):
    pipe = build().to(device)
    expected = call(pipe, steps=4)
    applied = caching(pipe, threshold=1e-9, first_steps=1)
    assert_agrees(call(pipe, steps=4), expected)
    assert "skipped 0 of 4 steps" in applied.report["cache_steps"].note
    assert applied.stats.captures == 3  # The first block, the rest and the decoder.


def test_a_threshold_skips_first_where_diffusers_does(device, monkeypatch):
    """After that the two estimate differently, and so meet other latents."""
    pipe, theirs, runs = tiny_flux().to(device), tiny_flux().to(device), []
    theirs.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.4))
    theirs.transformer.single_transformer_blocks[0].attn.register_forward_hook(
        lambda *_: runs.append(theirs.scheduler.step_index or 0)
    )
    caching(pipe, threshold=0.4, first_steps=1, last_steps=0)
    computed = count_calls(monkeypatch, Forecast, "_learn")
    paint(pipe, steps=24), paint(theirs, steps=24)
    ours = {step for _, step, *_ in computed}
    assert min(set(range(24)) - ours) == min(set(range(24)) - set(runs)) > 1


def test_image_to_image_computes_its_own_last_step_under_a_callback(device, monkeypatch):
    pipe = tiny_flux(pipeline_class=diffusers.FluxImg2ImgPipeline).to(device)
    caching(pipe, interval=2, first_steps=1)
    computed, counts = count_calls(monkeypatch, Forecast, "_learn"), []
    callback = lambda *_: counts.append(len(computed)) or {}  # noqa: E731
    image = torch.rand(1, 3, 16, 16)
    paint(pipe, image=image, strength=0.5, steps=8, callback_on_step_end=callback)
    assert counts == [1, 1, 2, 3]


def test_the_demo_model_draws_the_same_shapes():
    pipe = optpipe.load("demo", device="cpu")
    expected = generate(pipe, range(6), steps=25)
    applied = caching(pipe)
    errors = (generate(pipe, range(6), steps=25) - expected).square().mean((1, 2, 3))
    assert "skipped 9 of 25" in applied.report["cache_steps"].note
    assert -10 * errors.max().log10() > 40


def test_where_there_are_no_steps_to_skip_it_says_so():
    assert (
        "only a pipeline has steps" in caching(tiny_flux().transformer).report["cache_steps"].note
    )
    gated = {"cache_steps": {"threshold": 0.1}}
    compiled = optpipe.optimize(tiny_pipeline(), {"rules": ["compile", gated]})
    assert "in one piece" in compiled.report["cache_steps"].note
    assert "no transformer" in caching(unets.tiny_sdxl(), threshold=0.1).report["cache_steps"].note


def test_a_loop_of_the_users_own_skips_as_ours_does(device):
    class Mine(diffusers.DiTPipeline):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    ours, mine = tiny_pipeline().to(device), tiny_pipeline(0, Mine).to(device)
    for pipe in (ours, mine):
        pipe.scheduler = diffusers.HeunDiscreteScheduler()
    both = [caching(pipe, strict=False) for pipe in (ours, mine)]
    assert_agrees(generate(mine, steps=8), generate(ours, steps=8))
    for applied in both:
        assert "skipped 2 of 8" in applied.report["cache_steps"].note


@pytest.mark.parametrize(
    "options", [{"interval": 1}, {"threshold": 0}, {"first_steps": 0}, {"schedule": [1, 0]}]
)
def test_options_that_make_no_sense_are_refused(options):
    with pytest.raises(optpipe.OptpipeError, match=next(iter(options))):
        caching(tiny_pipeline(), **options)


def test_a_controlnet_pipeline_skips_though_it_makes_its_guidance_anew(device, monkeypatch):
    pipe = with_controlnet(tiny_flux()).to(device)
    applied = caching(pipe)
    tables = count_calls(monkeypatch, FusedFlux, "modulate")
    paint(pipe, steps=6, control_image=torch.rand(1, 3, 16, 16))
    assert "skipped 1 of 6 steps" in applied.report["cache_steps"].note
    assert len(tables) == 1


def test_the_last_step_runs_when_a_callback_ends_guidance(device, monkeypatch):
    pipe = tiny_sd3().to(device)
    applied = caching(pipe, interval=2)
    computed = count_calls(monkeypatch, Forecast, "_learn")
    cutoff = diffusers.callbacks.SD3CFGCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=3)
    paint(pipe, steps=9, callback_on_step_end=cutoff)
    assert [step for _, step, *_ in computed] == [0, 1, 2, 4, 5, 7, 8]
    assert "skipped 2 of 9 steps" in applied.report["cache_steps"].note


def test_two_passes_of_one_step_share_nothing_even_with_one_prompt(device):
    class Tiles(diffusers.FluxPipeline):
        @torch.no_grad()
        def __call__(self, tiles, **prompt):
            self.scheduler.set_timesteps(6, device, mu=1.0)
            for t in self.scheduler.timesteps:
                steps = [self.transformer(x, timestep=t[None] / 1000, **prompt)[0] for x in tiles]
                tiles = [x - 0.1 * step for x, step in zip(tiles, steps, strict=True)]
            return tiles

    pipe = tiny_flux(pipeline_class=Tiles, guidance_embeds=False).to(device)
    applied = caching(pipe)
    text, pooled = prompt_for(pipe, negative=False).values()
    ids = {"img_ids": torch.rand(4, 3, device=device), "txt_ids": text.new_zeros(7, 3)}
    call = partial(pipe, encoder_hidden_states=text, pooled_projections=pooled, **ids)
    tiles = torch.randn(2, 1, 4, 16, device=device)
    assert torch.equal(call(tiles)[1], call(tiles[1:])[0])
    assert "skipped 1 of 6 steps" in applied.report["cache_steps"].note


def test_a_pipeline_that_shares_the_denoiser_skips_only_if_its_own_profile_says_so(device):
    pipe = tiny_sd3().to(device)
    expected = paint(pipe, steps=6)
    caching(pipe, strict=False)
    sibling = diffusers.StableDiffusion3Pipeline(**pipe.components)
    optpipe.optimize(sibling, "auto")
    assert_agrees(paint(sibling, steps=6), expected)
    assert distance(paint(pipe, steps=6), expected) > 1e-3


@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize("blocks", [True, False])
def test_a_compiled_denoiser_skips_the_same_steps(blocks):
    with caching(pipe := tiny_pipeline()):
        expected = generate(pipe, steps=8)
    compiled = {"compile": {"blocks": blocks, "components": ["transformer"]}}
    applied = optpipe.optimize(pipe, {"rules": ["cache_steps", compiled]}, strict=True)
    assert_agrees(generate(pipe, steps=8), expected)
    assert applied.stats.compiles and "skipped 2 of 8" in applied.report["cache_steps"].note


@pytest.mark.parametrize("family", ["dit", "flux"])
@pytest.mark.parametrize("options", [{}, {"threshold": 1e9, "interval": 2}], ids=["fixed", "gated"])
def test_it_needs_no_fused_forward(device, family, options):
    build, call = FAMILIES[family]
    with caching(pipe := build().to(device), **options):
        expected = call(pipe, steps=8)
    rules = [{"cache_steps": options | {"hoist": False}}, "cuda_graph"]
    report = optpipe.optimize(pipe, {"rules": rules}).report
    assert_agrees(call(pipe, steps=8), expected)
    assert report.tiers["transformer"] == "stock"
