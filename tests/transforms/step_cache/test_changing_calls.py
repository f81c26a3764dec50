"""Calls that change midway: by a callback, a guider, or a loop of their own."""

import diffusers
import pytest
import torch
from diffusers.callbacks import SDXLCFGCutoffCallback
from diffusers.modular_pipelines.wan.modular_blocks_wan import WanCoreDenoiseStep

import optpipe
from optpipe.transforms.step_cache.forecast import Forecast, Pass
from tests.support import unets
from tests.support.calls import assert_agrees, count_calls
from tests.support.zoo_pipelines import PIPELINES, prompts

build_wan, call_wan = PIPELINES["Wan"]


@pytest.fixture
def computed(monkeypatch):
    """Gives the step of each pass that ran."""
    calls = count_calls(monkeypatch, Forecast, "_learn")
    return lambda: [step for _, step, *_ in calls]


def caching(pipe, **options):
    return optpipe.optimize(pipe, {"rules": [{"cache_steps": options or {"interval": 2}}]})


def twice(*steps):
    return sorted(steps * 2)


def test_guidance_that_begins_midway_is_skipped_with_the_prompts_pass(computed):
    wan, pipe = build_wan(), WanCoreDenoiseStep().init_pipeline()
    guider = diffusers.ClassifierFreeGuidance(4.0, start=0.4)
    pipe.update_components(transformer=wan.transformer, scheduler=wan.scheduler, guider=guider)
    caching(pipe)
    pipe(**prompts(pipe), height=32, width=32, num_frames=1, num_inference_steps=10)
    assert computed() == [0, 1, 2, *twice(4, 5, 7, 9)]


def test_under_a_threshold_the_first_pass_decides_for_both(computed, monkeypatch):
    def ends_after(this, before, after):
        this.first_residual = after - before
        this.is_skipped = this._earlier is not None and next(verdicts)
        return this.is_skipped

    verdicts = iter([True, False] * 4)
    monkeypatch.setattr(Pass, "ends_after", ends_after)
    caching(pipe := build_wan(), threshold=0.1)
    call_wan(pipe, steps=8)
    assert computed() == twice(0, 1, 2, 4, 6, 7)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda tensors: {"latents": tensors["latents"].flip(-1)}, (0, 1, 2, 4, 5, 6, 8)),
        (lambda tensors: {"latents": tensors["latents"].neg_()}, (0, 1, 2, 4, 5, 6, 8)),
        (lambda tensors: {"latents": tensors.pop("latents").clone()}, (0, 1, 2, 4, 6, 8)),
    ],
    ids=["new", "in place", "equal"],
)
def test_latents_that_a_callback_edits_are_not_forecast_from_the_old(computed, edit, expected):
    caching(pipe := build_wan())
    with torch.inference_mode():
        call_wan(pipe, 9, callback_on_step_end=lambda _, i, t, x: edit(x) if i == 4 else x)
    assert computed() == twice(*expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_prompt_that_is_edited_in_place_is_not_forecast_from_the_old(computed, mode):
    def edit(pipe, step, timestep, tensors):
        if step == 4:
            given["prompt_embeds"].neg_()
        return {}

    caching(pipe := build_wan())
    with mode():
        given = prompts(pipe)
        call_wan(pipe, 9, callback_on_step_end=edit, **given)
    assert computed() == twice(0, 1, 2, 4, 5, 6, 8)


def test_prompts_that_take_turns_both_count():
    def alternate(pipe, step, timestep, tensors):
        return {"prompt_embeds": prompts(pipe)["prompt_embeds"] * (step % 2 * 2 - 1)}

    expected = call_wan(pipe := build_wan(), callback_on_step_end=alternate)
    applied = caching(pipe)
    assert_agrees(call_wan(pipe, callback_on_step_end=alternate), expected)
    assert "skipped 0 of 8 steps; two steps are computed" in applied.report["cache_steps"].note


def test_diffusers_own_callbacks_still_get_their_tensors(computed):
    caching(pipe := unets.tiny_sdxl())
    cutoff = SDXLCFGCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=4)
    unets.paint(pipe, steps=9, callback_on_step_end=cutoff, output_type="latent")
    assert computed() == [0, 1, 2, 4, 5, 6, 8]


class Chunks(diffusers.DDIMPipeline):
    """Like a modular pipeline, it does not say how many steps it runs."""

    @torch.no_grad()
    def __call__(self, chunks, first=0):
        self.scheduler.set_timesteps(9)
        for x in chunks:
            for t in self.scheduler.timesteps[first:]:
                x = self.scheduler.step(self.unet(x, t).sample, t, x).prev_sample
            self.unet(x, torch.tensor(0))  # As one that keeps a finished chunk's context does.
        return x


def test_a_late_start_computes_its_own_last_step(computed):
    caching(pipe := Chunks(**unets.tiny_ddim().components))
    pipe([unets.noise(pipe, 0, 1, pipe.unet.config.in_channels, 8, 8)], first=3)
    assert computed()[:-1] == [0, 1, 2, 4, 5]


def test_no_chunk_is_forecast_from_an_earlier_one():
    caching(pipe := Chunks(**unets.tiny_ddim().components))
    chunks = unets.noise(pipe, 0, 2, 1, pipe.unet.config.in_channels, 8, 8)
    assert torch.equal(pipe(chunks), pipe(chunks[1:]))
