"""A lossless profile is judged by its steps: rounding passes, and small mistakes fail."""

from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

import optpipe
from optpipe.profile import Tolerance, load_profile
from optpipe.runs.execute import prepare
from optpipe.runs.media import rounding, stepping
from optpipe.runs.media.calling import Caller
from optpipe.runs.media.metrics import Baseline, Nudges, compare
from optpipe.runs.record import Outputs
from optpipe.runs.request import Request
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.wrong_images import mistaken, mistakes_fixture  # noqa: F401

DEMO = ("run", "--steps", 6, "--label", 3, "--check", "--json")


def demo(device="cpu", **flags):
    request = Request(**{"steps": 4, "labels": ("1", "7"), "device": device} | flags)
    return prepare(request, load_profile("stock"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_passes_on_the_graph_of_the_whole_loop(cli, device, dtype):
    result = cli(*DEMO, "--device", device, "--dtype", dtype, "--strict").json
    notes = {entry["rule"]: entry["note"] for entry in result["report"]}
    assert "whole loop" in notes["cuda_graph"]
    assert result["stats"]["fallbacks"] == 0
    for worst in (result["gate"]["diff"]["worst"], result["gate"]["second"]["worst"]):
        assert 0 < worst["steps"]["denoiser"] < 2
        assert worst["steps"]["scheduler"] == 0
        assert worst["nudges"]["psnr"] > 25


@pytest.mark.parametrize(
    ("how", "dtype", "part"),
    [
        ("swapped", "bfloat16", "the denoiser's error"),
        ("bias", "float16", "the denoiser's error"),
        ("vae_bias", "bfloat16", "the VAE's error"),
        ("last_step", "bfloat16", "the scheduler's error at step 6"),
    ],
)
def test_a_subtle_mistake_fails_and_its_part_is_named(cli, device, how, dtype, part):
    flags = "--device", device, "--dtype", dtype
    assert cli(*DEMO, *mistaken(how), *flags, status=1).json["gate"]["failures"][0].startswith(part)


@pytest.mark.parametrize("how", ["stale_noise", "stale_labels", "baked_guidance"])
def test_what_a_graph_keeps_from_its_first_request_fails_the_second(cli, device, how):
    gate = cli.run("--check", "--json", "--device", device, *mistaken(how), status=1).json["gate"]
    assert gate["diff"]["passed"]
    assert gate["failures"][0].startswith("on a second request, the denoiser's error")


def test_a_written_tolerance_bounds_the_final_images_alone(cli):
    wide = {"min_psnr": 1, "max_relative_error": 9}
    cli.run("--check", *mistaken("bias", tolerance=wide), "--out", "wide")
    assert not Path("wide/steps.safetensors").exists()
    Path("tight.yaml").write_text("{extends: auto, tolerance: {min_psnr: 200}}")
    assert "below min_psnr 200" in cli.run("--check", "--profile", "tight.yaml", status=1).out


def test_a_run_without_its_steps_is_judged_by_its_images(cli):
    cli.run("--out", "run")
    assert "stock, nudged" in cli("diff", "run").out
    Path("run/steps.safetensors").write_bytes(b"cut")
    assert "steps.safetensors is damaged" in cli("diff", "run", status=2).err
    Path("run/steps.safetensors").unlink()
    found = cli("diff", "run", "--json").json
    assert found["worst"]["steps"] is None
    assert "only final images count" in found["notes"][-1]


def test_steps_past_the_size_limit_are_not_kept(monkeypatch):
    caller = demo()
    assert caller.record()[0].trace.latents.shape == (2, 4, 4, 16, 16)
    monkeypatch.setattr(stepping, "MAX_TRACE_BYTES", 20_000)
    assert caller.record()[0].trace is None


@pytest.mark.parametrize("name", ["UniPCMultistepScheduler", "EulerAncestralDiscreteScheduler"])
def test_stock_follows_its_own_steps_exactly(name):
    first = demo(dtype="bfloat16")
    first.pipe.scheduler = getattr(diffusers, name).from_config(first.pipe.scheduler.config)
    caller = Caller(first.pipe, replace(first.inputs, seeds=[5, 9]))
    own = caller.record()[0]
    followed = caller.record(own.trace)[0]
    assert compare(own, followed).identical
    assert np.array_equal(own.trace.outputs, followed.trace.outputs)


def test_amplified_rounding_passes_and_a_drift_far_beyond_it_fails(monkeypatch):
    monkeypatch.setattr(rounding, "MAX_NUDGES", 3)
    stock, limits = demo(dtype="bfloat16"), Tolerance(min_psnr=90)
    recorded = stock.record()[0]
    with optpipe.optimize(stock.pipe, "auto"):
        outputs = stock.record()[0]
    assert compare(recorded, outputs).failures(limits)
    agreement = compare(rounding.baseline_for(stock, recorded, outputs, limits, True), outputs)
    assert (agreement.failures(limits), agreement.excused) == ([], 2)

    # Each step is as right as before, but stock's own images are elsewhere.
    far = replace(recorded, frames=recorded.frames + 0.05)
    monkeypatch.setattr(
        rounding, "compare", lambda a, b, **_: compare(a if b is outputs else recorded, b)
    )
    agreement = compare(rounding.baseline_for(stock, far, outputs, limits, True), outputs)
    assert agreement.failures(limits)[0].startswith("PSNR")


def test_a_nudge_excuses_no_broken_image(cli, monkeypatch):
    monkeypatch.setattr(rounding, "MAX_NUDGES", 2)
    limits = load_profile("turbo").to_dict()["tolerance"]
    result = cli(*DEMO, *mistaken("stale_noise", tolerance=limits), status=1).json
    assert not result["gate"]["second"]["worst"]["nudges"]["excuses"]


@pytest.mark.parametrize(("count", "excused", "passes"), [(1, 1, 1), (12, 6, 0), (200, 11, 1)])
def test_a_nudge_excuses_only_a_few_lossy_rows(count, excused, passes):
    stock = np.zeros((count, 1, 3, 8, 8), np.float32)
    is_far = np.arange(count) < excused
    nudges = [Nudges(10.0, 0.0, bool(far)) for far in is_far]
    images = stock + np.where(is_far, 0.3, 0.01).reshape(-1, 1, 1, 1, 1).astype(np.float32)
    agreement = compare(Baseline(stock, None, nudges=nudges, steps=None), Outputs(images, None))
    assert bool(agreement.failures(load_profile("turbo").tolerance)) != passes


def test_new_limits_do_not_inherit_an_allowance():
    assert load_profile({"extends": "turbo"}).tolerance.nudge
    own = load_profile({"extends": "turbo", "tolerance": {"min_psnr": 30}}).tolerance
    assert own == Tolerance(min_psnr=30, max_relative_error=0.45)


def test_watching_steps_leaves_no_trace_on_the_pipeline():
    caller = demo()
    step, state = type(caller.pipe.scheduler).step, torch.get_rng_state()
    with stepping.nudged(caller.pipe, 0.1, 0):
        assert torch.equal(state, torch.get_rng_state())
        nudged = caller.record()[0]
    assert type(caller.pipe.scheduler).step is step
    assert "decode" not in vars(caller.pipe.vae)
    assert not compare(nudged, caller.record()[0]).identical
    assert not caller.pipe.transformer._forward_pre_hooks
