"""Under a sampler that adds noise, `cache_steps` skips nothing and says so."""

import diffusers
import pytest
import torch

import optpipe
from optpipe.runtime.noise import adds_noise
from tests.support import unets
from tests.support.calls import assert_agrees
from tests.support.text_to_image import paint, tiny_flux

CACHING = {"extends": "auto", "rules": ["cache_steps"]}


@pytest.mark.parametrize(
    ("name", "options", "eta", "expected"),
    [
        ("DDIMScheduler", {}, None, False),
        ("DDIMScheduler", {}, 1.0, True),
        ("DDPMScheduler", {}, None, True),
        ("EulerDiscreteScheduler", {}, 1.0, False),
        ("EulerAncestralDiscreteScheduler", {}, None, True),
        ("HeunDiscreteScheduler", {}, None, False),
        ("KDPM2AncestralDiscreteScheduler", {}, None, True),
        ("PNDMScheduler", {}, None, False),
        ("UniPCMultistepScheduler", {}, None, False),
        ("UniPCMultistepScheduler", {"lower_order_final": False}, None, False),
        ("DPMSolverMultistepScheduler", {}, None, False),
        ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}, None, True),
        ("LCMScheduler", {}, None, True),
        ("TCDScheduler", {}, None, True),
        ("TCDScheduler", {}, 0.0, False),
        ("FlowMatchEulerDiscreteScheduler", {}, None, False),
        ("FlowMatchHeunDiscreteScheduler", {}, None, False),
        ("FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}, None, True),
    ],
)
def test_noise_is_found_without_drawing_any(name, options, eta, expected):
    scheduler = getattr(diffusers, name)(**options)
    scheduler.set_timesteps(10)
    state = torch.get_rng_state()
    assert adds_noise(scheduler, eta) is expected
    assert torch.equal(state, torch.get_rng_state())


def test_a_call_with_one_step_left_does_not_stop_later_calls_skipping(monkeypatch):
    monkeypatch.setattr("optpipe.runtime.noise._known", {})
    pipe = unets.tiny_sdxl(pipeline_class=diffusers.StableDiffusionXLImg2ImgPipeline)
    applied = optpipe.optimize(pipe, {"rules": ["cache_steps"]})
    for strength in (0.2, 1.0):
        unets.paint(pipe, steps=8, image=torch.zeros(1, 4, 8, 8), strength=strength)
    assert "skipped 2 of 8" in applied.report["cache_steps"].note


def test_a_pipelines_own_default_for_eta_counts():
    class Noisy(diffusers.DDIMPipeline):
        def __call__(self, eta=1.0, **options):
            return super().__call__(eta=eta, **options)

    applied = optpipe.optimize(pipe := Noisy(**unets.tiny_ddim().components), CACHING)
    unets.paint(pipe, steps=5)
    assert "nothing skipped" in applied.report["cache_steps"].note


def test_a_dit_keeps_its_images_and_skips_again_under_another_sampler(device):
    pipe = optpipe.load("demo", device=device, dtype="float32")
    plain = pipe.scheduler
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(plain.config)

    def draw():
        torch.manual_seed(0)
        return pipe([3], num_inference_steps=8, output_type="pt").images

    expected = draw()
    applied = optpipe.optimize(pipe, CACHING)
    torch.testing.assert_close(draw(), expected, atol=1e-3, rtol=0)
    assert "nothing skipped, as its scheduler adds noise" in applied.report["cache_steps"].note
    pipe.scheduler = plain
    draw()
    assert "skipped 2 of 8" in applied.report["cache_steps"].note


def test_a_prompted_pipeline_skips_nothing_under_a_noisy_sampler(device):
    pipe = tiny_flux().to(device)
    pipe.scheduler.register_to_config(stochastic_sampling=True)

    def draw():
        torch.manual_seed(0)
        return paint(pipe, steps=8)

    expected = draw()
    applied = optpipe.optimize(pipe, CACHING)
    assert_agrees(draw(), expected)
    assert "nothing skipped" in applied.report["cache_steps"].note


def test_noise_that_comes_only_midway_is_found_whatever_ran_before():
    """SA-Solver adds it between timesteps 800 and 200."""
    scheduler = diffusers.SASolverScheduler()
    for steps, expected in (1, False), (25, True), (1, False):
        scheduler.set_timesteps(steps)
        assert adds_noise(scheduler) is expected
