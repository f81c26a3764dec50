"""Every scheduler that DiTPipeline accepts gives stock results, and says how it was captured."""

import diffusers
import pytest
import torch
from diffusers.schedulers import KarrasDiffusionSchedulers

import optpipe
from tests.support.calls import assert_agrees, generate
from tests.support.models import tiny_pipeline

STEP_BY_STEP = {
    "DDPMScheduler",
    "DPMSolverSDEScheduler",
    "EulerAncestralDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "LCMScheduler",
    "UniPCMultistepScheduler",
}
CASES = [
    (name, {}, "step by step" if name in STEP_BY_STEP else "whole loop")
    for name in [*KarrasDiffusionSchedulers.__members__, "LCMScheduler"]
] + [
    ("DDIMScheduler", {"clip_sample": True, "prediction_type": "v_prediction"}, "whole loop"),
    ("DDIMScheduler", {"thresholding": True}, "whole loop"),
    ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True, "solver_order": 3}, "whole loop"),
    ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}, "step by step"),
]


@pytest.mark.parametrize(("name", "config", "capture"), CASES)
def test_scheduler_gives_stock_results(device, name, config, capture):
    if name == "DPMSolverSDEScheduler":
        pytest.importorskip("torchsde")
    stock, pipe = tiny_pipeline().to(device), tiny_pipeline().to(device)
    for each in (stock, pipe):
        each.scheduler = getattr(diffusers, name).from_config(each.scheduler.config, **config)
    applied = optpipe.optimize(pipe, "dit_fast")
    for seed in (0, 1, 2):
        expected = generate(stock, (3, 7), steps=5, seed=seed)
        assert_agrees(generate(pipe, (3, 7), steps=5, seed=seed), expected, 1e-3)
    assert capture in applied.report["cuda_graph"].note, applied.stats.reasons
    assert applied.stats.captures == 2  # The denoiser or the loop, and the decoder.
    assert applied.stats.fallbacks == (0 if capture == "whole loop" else 3)


def test_replacing_or_editing_the_scheduler_after_a_capture(device):
    stock, pipe = tiny_pipeline().to(device), tiny_pipeline().to(device)
    optpipe.optimize(pipe, "dit_fast")

    def edit_table(each):
        each.scheduler.alphas_cumprod.pow_(0.5)

    def edit_config(each):
        each.scheduler.register_to_config(prediction_type="v_prediction")

    def replace(each):
        each.scheduler = diffusers.DEISMultistepScheduler.from_config(each.scheduler.config)

    before = generate(pipe)
    for change in (edit_table, edit_config, replace):
        change(stock)
        change(pipe)
        after = generate(pipe)
        assert_agrees(after, generate(stock))
        assert not torch.allclose(after, before, atol=1e-3)
        before = after


def test_a_patched_scheduler_step_still_runs_at_every_step(device):
    pipe, seen = tiny_pipeline().to(device), []
    step = pipe.scheduler.step
    pipe.scheduler.step = lambda output, t, sample: seen.append(int(t)) or step(output, t, sample)
    applied = optpipe.optimize(pipe, "dit_fast")
    generate(pipe)
    generate(pipe)
    assert seen == [666, 333, 0] * 2
    assert "step by step" in applied.report["cuda_graph"].note
