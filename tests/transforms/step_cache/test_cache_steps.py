"""Skipping steps: against diffusers' own cache, the stock blocks, and the trained demo model."""

from functools import partial

import diffusers
import diffusers.callbacks
import pytest
import torch

import optpipe
from optpipe.families.flux.fused import FusedFlux
from optpipe.transforms.step_cache.cache import StepCache
from tests.support.calls import assert_agrees, count_calls, distance, generate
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


def skip_with_hooks(model, skipped):
    """The same estimate, made around the stock model's own blocks."""
    firsts, residuals = [], {}

    def after_first_block(module, arguments, output):
        firsts.append(output[1] if isinstance(output, tuple) else output)

    def before_output_norm(module, arguments):
        step, h = len(firsts) - 1, arguments[0]
        if step not in skipped:
            residuals[step] = h - firsts[-1]
            return None
        (earlier, old), (later, new) = list(residuals.items())[-2:]
        return firsts[-1] + new + (new - old) * (step - later) / (later - earlier), *arguments[1:]

    model.transformer_blocks[0].register_forward_hook(after_first_block)
    model.norm_out.register_forward_pre_hook(before_output_norm)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fixed_schedule_skips_its_steps_and_keeps_nothing_between_calls(device, family):
    build, call = FAMILIES[family]
    pipe, oracle = build().to(device), build().to(device)
    stock = call(pipe, steps=8)
    skip_with_hooks(oracle.transformer, skipped={2, 3, 5, 6})
    applied = caching(pipe, interval=3, first_steps=2)
    first = call(pipe, steps=8)
    assert_agrees(first, call(oracle, steps=8))
    assert distance(first, stock) > 1e-3
    call(pipe, steps=3, seed=1)
    assert torch.equal(call(pipe, steps=8), first)
    assert "skipped 4 of 8 steps" in applied.report["cache_steps"].note
    assert ("whole loop" in applied.report["cuda_graph"].note) == (family == "dit")


@pytest.mark.parametrize("build, call", [*FAMILIES.values(), (tiny_large_dit, generate)])
def test_a_threshold_that_nothing_passes_gives_stock_results(device, build, call):
    pipe = build().to(device)
    expected = call(pipe, steps=4)
    applied = caching(pipe, threshold=1e-9, first_steps=1)
    assert_agrees(call(pipe, steps=4), expected)
    assert "skipped 0 of 4 steps" in applied.report["cache_steps"].note
    assert applied.stats.captures == 4  # The first block, the rest, the output and the decoder.


@pytest.mark.parametrize("cfg", [1.0, 3.0])
def test_a_threshold_skips_the_steps_that_diffusers_skips(device, monkeypatch, cfg):
    """diffusers repeats the last residual where we extrapolate, so that is made the same."""
    monkeypatch.setattr(StepCache, "at", lambda self, step: self._known[-1][1])
    call = partial(paint, steps=12, true_cfg_scale=cfg)
    pipe, theirs = tiny_flux().to(device), tiny_flux().to(device)
    theirs.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.8))
    applied = caching(pipe, threshold=0.8, first_steps=1, last_steps=0)
    assert_agrees(call(pipe), call(theirs))
    assert 2 <= int(applied.report["cache_steps"].note.split()[-4]) <= 9


def test_image_to_image_computes_its_own_last_step_under_a_callback(device, monkeypatch):
    pipe = tiny_flux(pipeline_class=diffusers.FluxImg2ImgPipeline).to(device)
    caching(pipe, first_steps=1)
    skips, skipped = count_calls(monkeypatch, StepCache, "at"), []
    callback = lambda *_: skipped.append(len(skips)) or {}  # noqa: E731
    image = torch.rand(1, 3, 16, 16)
    paint(pipe, image=image, strength=0.5, steps=8, callback_on_step_end=callback)
    assert skipped == [0, 1, 1, 1]


def test_the_demo_model_draws_the_same_shapes():
    pipe = optpipe.load("demo", device="cpu")
    expected = generate(pipe, range(6), steps=25)
    applied = caching(pipe)
    errors = (generate(pipe, range(6), steps=25) - expected).square().mean((1, 2, 3))
    assert "skipped 11 of 25" in applied.report["cache_steps"].note
    assert -10 * errors.max().log10() > 30


def test_where_there_are_no_steps_to_skip_it_says_so():
    class Mine(diffusers.DiTPipeline):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    assert (
        "only a pipeline has steps" in caching(tiny_flux().transformer).report["cache_steps"].note
    )
    assert "loop of its own" in caching(tiny_pipeline(0, Mine)).report["cache_steps"].note
    compiled = optpipe.optimize(tiny_pipeline(), {"rules": ["compile", "cache_steps"]})
    assert compiled.report["cache_steps"].status == "skipped"


@pytest.mark.parametrize("options", [{"interval": 1}, {"threshold": 0}, {"first_steps": 0}])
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
    applied = caching(pipe)
    skips = count_calls(monkeypatch, StepCache, "at")
    cutoff = diffusers.callbacks.SD3CFGCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=3)
    paint(pipe, steps=9, callback_on_step_end=cutoff)
    assert [step for _, step in skips] == [3, 6]
    assert "skipped 2 of 9 steps" in applied.report["cache_steps"].note


def test_two_passes_of_one_step_share_nothing_even_with_one_prompt(device):
    class Tiles(diffusers.FluxPipeline):
        @torch.no_grad()
        def __call__(self, tiles, unit=1000, **prompt):
            self.scheduler.set_timesteps(6, device, mu=1.0)
            for t in self.scheduler.timesteps:
                steps = [self.transformer(x, timestep=t[None] / unit, **prompt)[0] for x in tiles]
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
    call(tiles, unit=999)
    assert "nothing skipped" in applied.report["cache_steps"].note


def test_a_pipeline_that_shares_the_denoiser_skips_only_if_its_own_profile_says_so(device):
    pipe = tiny_sd3().to(device)
    expected, applied = paint(pipe, steps=6), caching(pipe, strict=False)
    sibling = diffusers.StableDiffusion3Pipeline(**pipe.components)
    optpipe.optimize(sibling, "auto")
    assert_agrees(paint(sibling, steps=6), expected)
    assert distance(paint(pipe, steps=6), expected) > 1e-3

    pipe.transformer.proj_out.register_forward_hook(lambda *_: None)
    assert_agrees(paint(pipe, steps=6), expected)
    assert "skipped" not in applied.report["cache_steps"].note


@pytest.mark.usefixtures("traced_only")
def test_a_fused_forward_with_compiled_blocks_skips_the_same_steps():
    with caching(pipe := tiny_pipeline()):
        expected = generate(pipe, steps=8)
    compiled = {"compile": {"blocks": True, "components": ["transformer"]}}
    applied = optpipe.optimize(pipe, {"rules": ["cache_steps", compiled]}, strict=True)
    assert_agrees(generate(pipe, steps=8), expected)
    assert applied.stats.compiles and "skipped 2 of 8" in applied.report["cache_steps"].note


def test_a_fused_forward_skips_nothing_without_hoisting():
    rules = [{"cache_steps": {"hoist": False, "optional": True}}]
    report = optpipe.optimize(tiny_pipeline(), {"rules": rules}).report
    assert "only with hoist_conditioning" in report["cache_steps"].note
    assert report.tiers["transformer"] == "stock"
