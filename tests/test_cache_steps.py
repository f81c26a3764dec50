"""Skipping steps: against diffusers' own cache, the stock blocks, and the trained demo model."""

from functools import partial

import diffusers
import pytest
import torch

import optpipe
from optpipe.families.step_cache import StepCache
from tests.calls import assert_agrees, distance, generate
from tests.models import tiny_large_dit, tiny_pipeline
from tests.test_contract import count_calls
from tests.text_to_image import paint, tiny_flux, tiny_pixart, tiny_sd3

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


@pytest.mark.parametrize("true_guidance", [1.0, 3.0])
def test_a_threshold_skips_the_steps_that_diffusers_skips(device, monkeypatch, true_guidance):
    """diffusers repeats the last residual where we extrapolate, so that is made the same."""
    monkeypatch.setattr(StepCache, "_foretell", lambda self: self._residuals[-1][1])
    call = partial(paint, steps=12, true_cfg_scale=true_guidance)
    pipe, theirs = tiny_flux().to(device), tiny_flux().to(device)
    theirs.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.8))
    applied = caching(pipe, threshold=0.8, first_steps=1, last_steps=0)
    assert_agrees(call(pipe), call(theirs))
    assert 2 <= int(applied.report["cache_steps"].note.split()[-4]) <= 9


def test_image_to_image_computes_its_own_last_step_under_a_callback(device, monkeypatch):
    pipe = tiny_flux(pipeline_class=diffusers.FluxImg2ImgPipeline).to(device)
    caching(pipe, first_steps=1)
    skips, skipped = count_calls(monkeypatch, StepCache, "_foretell"), []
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
