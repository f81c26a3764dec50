"""What is on the GPU when, what is copied, and which budgets are refused."""

import random
import re
from contextlib import ExitStack

import accelerate
import diffusers
import pytest
import torch

import optpipe
from optpipe.errors import InputError, ProfileError
from optpipe.families.flux.fused import FusedFlux
from optpipe.transforms.offload.cuda import Link
from optpipe.transforms.offload.decoding import decoding_peak
from optpipe.transforms.offload.plan import SLOTS, Sizes, plan
from tests.support import llamas, unets
from tests.support.calls import assert_agrees, count_calls
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.fake_link import FakeLink
from tests.support.text_to_image import paint, tiny_flux, with_controlnet

BLOCKS = 8


def offloaded(*rules, pipe=None, **options):
    pipe = pipe or tiny_flux(num_layers=2, num_single_layers=BLOCKS - 2)
    rule = {"offload": {"device": "cpu", **options}}
    applied = optpipe.optimize(pipe, {"extends": "auto", "rules": [*rules, rule]})
    return pipe, applied, applied._target.offloader.link


def streamed(applied):
    return int(re.search(r"(\d+) of \d+ blocks streamed", applied.report["offload"].note)[1])


def test_any_plan_fits_its_room_and_wastes_less_than_a_block():
    rng = random.Random(0)
    for _ in range(500):
        blocks, hoisted = ([rng.randint(1, 40) for _ in range(rng.randint(0, n))] for n in (20, 5))
        sizes = Sizes(rng.randint(0, 30), blocks, hoisted)
        room, most = rng.randint(sizes.floor, sizes.floor + 400), rng.choice([None, None, 0, 3])
        chosen = plan(sizes, room, most)
        moving = [blocks[n] for n in chosen.streamed]
        slots = min(SLOTS, len(moving)) * max(moving, default=0)
        kept = sum(blocks) - sum(moving) + sum(hoisted[: chosen.hoisted])
        assert sizes.rest + kept + slots + sizes.in_passing <= room
        if most is not None:
            assert len(blocks) - len(moving) <= most
        elif moving:
            assert sizes.rest + kept + sizes.in_passing + (SLOTS + 1) * max(blocks) > room


def test_streamed_blocks_are_spread_out_and_spare_the_first():
    assert sorted(plan(Sizes(0, [10] * 12, []), 100).streamed) == [1, 3, 6, 9]


def test_a_larger_request_keeps_fewer_blocks_within_the_same_budget(fake_gpu, monkeypatch):
    pipe, applied, link = offloaded(max_memory="600KiB")
    counts = []
    for size, activations in ((16, 20_000), (24, 70_000), (16, 20_000)):
        monkeypatch.setattr(FakeLink, "activations", activations)
        link.peak = 0
        paint(pipe, steps=2, height=size, width=size)
        counts.append(streamed(applied))
        assert 0 < link.peak <= 600 * 1024 - activations
        assert link.weights() == 0
    assert 0 < counts[0] == counts[2] < counts[1] < BLOCKS


def test_without_a_budget_it_fits_what_is_free(fake_gpu, monkeypatch):
    pipe, applied, link = offloaded()
    paint(pipe, steps=2)
    assert streamed(applied) == 0
    monkeypatch.setattr(FakeLink, "free", 500_000)
    link.peak = 0
    paint(pipe, steps=2)
    assert streamed(applied) > 0
    assert link.peak <= 500_000


def test_a_step_copies_each_streamed_block_once_and_no_modulation(fake_gpu):
    pipe, _, link = offloaded(max_resident_blocks=0)

    def copies(steps):
        link.sent.clear(), link.fetched.clear()
        paint(pipe, steps=steps)
        return len(link.sent), len(link.fetched)

    (sent, fetched), longer = copies(2), copies(4)
    assert longer == (sent + 2 * BLOCKS, fetched)
    assert fetched == BLOCKS + 2


def test_a_skipped_step_copies_no_block(fake_gpu):
    pipe, applied, link = offloaded("cache_steps", max_resident_blocks=0)
    paint(pipe, steps=4)
    unskipped = len(link.sent)
    paint(pipe, steps=6)
    assert "skipped 1 of 6" in applied.report["cache_steps"].note
    assert len(link.sent) == 2 * unskipped + BLOCKS


def test_a_controlnet_stays_with_its_denoiser_and_the_vae_does_not(fake_gpu, monkeypatch):
    pipe, _, link = offloaded(pipe=with_controlnet(tiny_flux()))
    control = {"control_image": torch.ones(1, 3, 16, 16)}
    paint(pipe, steps=2, **control)
    loads = count_calls(monkeypatch, FakeLink, "allocate")
    link.peak = 0
    paint(pipe, steps=3, **control)
    sizes = [size for _, size in loads]
    assert len(sizes) == 3  # The VAE, the two denoisers, and the VAE.
    assert link.peak == max(sizes)


def test_a_budget_is_refused_up_front_with_the_least_that_would_do(fake_gpu, monkeypatch):
    pipe = tiny_flux()
    with pytest.raises(InputError, match=r"default size needs about .* max_memory is 10KiB"):
        offloaded(pipe=pipe, max_memory="10KiB")
    assert "forward" not in vars(pipe.transformer)

    large = {"height": 64, "width": 64, "steps": 1}
    _, _, link = offloaded(pipe=pipe, max_memory="400KiB")
    with pytest.raises(InputError, match=r"vae has .*enable_tiling") as refusal:
        paint(pipe, **large)
    assert not link.sent
    paint(pipe, **large, output_type="latent")
    least = re.search(r"about (\S+)", str(refusal.value))[1]
    offloaded(pipe=pipe, max_memory=least)
    paint(pipe, **large)

    monkeypatch.setattr(FakeLink, "activations", 2**30)
    steps = count_calls(monkeypatch, type(pipe.scheduler), "step")
    with pytest.raises(InputError, match=r"needs more GPU memory.* transformer has"):
        paint(pipe)
    assert not steps


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def test_a_decoding_that_may_not_fit_is_tried_first_and_once(fake_gpu, monkeypatch):
    pipe, large = tiny_flux(), {"height": 64, "width": 64, "steps": 1}
    expected, tensors = paint(pipe, **large), decoding_peak(pipe.vae, (1, 4, 32, 32))
    offloaded(pipe=pipe, max_memory=f"{3 * tensors // 1024}KiB")
    steps = count_calls(monkeypatch, type(pipe.scheduler), "step")
    decodings = count_calls(monkeypatch, type(pipe.vae), "_decode")
    failing = pipe.vae.decoder.conv_out.register_forward_hook(run_out)
    with failing, pytest.raises(InputError, match=r"needs more GPU .*vae has .*enable_tiling"):
        paint(pipe, **large)
    assert not steps
    for count in (2, 1):
        decodings.clear()
        assert_agrees(paint(pipe, **large), expected)
        assert len(decodings) == count


def test_a_size_that_an_image_decides_is_refused_before_the_first_step(fake_gpu, monkeypatch):
    pipe = unets.tiny_sd(pipeline_class=diffusers.StableDiffusionImg2ImgPipeline)
    offloaded(pipe=pipe, max_memory="1MiB")
    unets.paint(pipe, image=torch.ones(1, 3, 16, 16), steps=2)
    steps = count_calls(monkeypatch, type(pipe.scheduler), "step")
    with pytest.raises(InputError, match=r"needs about .* vae has"):
        unets.paint(pipe, image=torch.ones(1, 3, 128, 128), steps=2)
    assert not steps


def crowded_at_the_third_pass(monkeypatch, *rules):
    """Activations then outgrow the margin, in the middle of a pass."""
    pipe, _, link = offloaded(*rules, max_memory="600KiB")
    passes = []

    def embed(*args):
        passes.append(link.weights())
        monkeypatch.setattr(FakeLink, "activations", 20_000 if len(passes) < 3 else 150_000)
        return first_block(*args)

    first_block = FusedFlux.first_block
    monkeypatch.setattr(FusedFlux, "first_block", embed)
    return pipe, passes


def test_a_pass_that_runs_out_of_memory_is_made_again_with_fewer_blocks(fake_gpu, monkeypatch):
    resident = tiny_flux(num_layers=2, num_single_layers=BLOCKS - 2)
    optpipe.optimize(resident, "auto")
    expected = paint(resident, steps=5)
    pipe, weights = crowded_at_the_third_pass(monkeypatch)
    assert torch.equal(paint(pipe, steps=5), expected)
    assert len(weights) == 6
    assert weights[0] == weights[3] <= weights[4] < weights[2]


def test_a_crowded_pass_is_repeated_under_step_caching_too(fake_gpu, monkeypatch):
    resident = tiny_flux(num_layers=2, num_single_layers=BLOCKS - 2)
    optpipe.optimize(resident, {"rules": ["cache_steps"]})
    expected = paint(resident, steps=6)
    pipe, _ = crowded_at_the_third_pass(monkeypatch, "cache_steps")
    assert_agrees(paint(pipe, steps=6), expected)


def test_overlapping_calls_share_the_allocators_cap_and_give_it_back(monkeypatch):
    fractions = [0.5]
    for name, fake in {
        "Stream": lambda _: None,
        "mem_get_info": lambda _: (900, 1000),
        "memory_reserved": lambda _: 100,
        "get_per_process_memory_fraction": lambda _: fractions[-1],
        "set_per_process_memory_fraction": lambda fraction, _: fractions.append(fraction),
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    link = Link(torch.device("cuda", 0))
    with ExitStack() as first:
        first.enter_context(link.capped(100))
        assert link.available() == 400
        with link.capped(350):
            first.close()
    assert fractions == [0.5, 0.2, 0.5, 0.45, 0.5]


def test_the_decoders_peak_follows_the_size_and_tiling():
    vae = tiny_flux().vae
    small, large = (decoding_peak(vae, (1, 4, side, side)) for side in (32, 64))
    assert small >= 3 * 8 * 64 * 64 * 4  # A residual block's input, branch and result.
    assert large == pytest.approx(4 * small, rel=0.05)
    vae.enable_tiling()
    assert 0 < decoding_peak(vae, (1, 4, 12, 12)) < small / 4


@pytest.mark.parametrize("size", ["12", "0GiB", "-1GiB", "12 gallons", "1e9GB"])
def test_a_size_needs_its_unit(size):
    with pytest.raises(ProfileError, match="12GiB"):
        optpipe.optimize(tiny_flux(), {"rules": [{"offload": size}]})


def test_what_it_cannot_serve(fake_gpu):
    pipe = tiny_flux()
    accelerate.cpu_offload(pipe.vae, torch.device("cpu"))
    with pytest.raises(ProfileError, match="vae is offloaded by hooks already"):
        offloaded(pipe=pipe)
    with pytest.raises(ProfileError, match="offload found no site"):
        offloaded(pipe=llamas.tiny(), max_memory="1GiB")


def test_on_a_cpu_it_is_skipped():
    profile = {"extends": "low_memory", "rules": [{"offload": {"device": "cpu"}}]}
    assert "needs a CUDA device" in optpipe.optimize(tiny_flux(), profile).report["offload"].note


def test_max_memory_adds_the_rule_to_a_run(fake_gpu, cli):
    run = cli.run("--profile", "dit_fast", "--max-memory", "1GiB", "--check", "--json").json
    assert "blocks streamed, in 1GiB" in str(run["report"])
    assert run["gate"]["passed"]
    assert "needs about" in cli.run("--max-memory", "1KiB", status=2).err
    assert "--max-memory cannot be '12'" in cli.run("--max-memory", "12", status=2).err


def test_running_out_of_memory_names_the_remedy(monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    pipe = tiny_flux()
    optpipe.optimize(pipe, "auto")
    monkeypatch.setattr(pipe.vae, "decode", fail)
    with pytest.raises(torch.OutOfMemoryError, match="low_memory"):
        paint(pipe, steps=1)
