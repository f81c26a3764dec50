"""`quantize_attention`: which attentions it takes, on every tier, and which it leaves."""

import re
from functools import partial

import pytest
import torch
from peft import LoraConfig
from torch import nn
from torch.nn import functional

import optpipe
from optpipe.errors import ProfileError
from optpipe.kernels.attention import fp8_attention
from optpipe.kernels.autotune import Autotuner
from optpipe.kernels.rotary import rotary
from tests.conftest import needs_fp8
from tests.support import fake_graphs, fake_link
from tests.support.calls import (
    FP8_BOUND,
    assert_agrees,
    count_calls,
    distance,
    generate,
    structure_of,
)
from tests.support.models import randomize, tiny_pipeline
from tests.support.text_to_image import paint, tiny_flux, tiny_pixart, tiny_sd3
from tests.support.zoo_pipelines import LAYERS, PIPELINES, caller, qwen_image, z_image

pytestmark = needs_fp8
SWEEP = pytest.mark.sweep
COMPILED = {"compile_blocks": {"cpu": True}}
EVERY = PIPELINES | {
    "FLUX": (tiny_flux, paint),
    "SD3": (tiny_sd3, paint),
    "PixArt": (tiny_pixart, paint),
    "QwenImage": (qwen_image, caller()),  # With no mask.
    "ZImage": (z_image, partial(PIPELINES["ZImage"][1], guidance_scale=0)),
}


@pytest.fixture
def in_fp8(monkeypatch):
    """The calls of the kernel. On a GPU it would lose to 16 bits at these sizes."""
    choose = Autotuner.choose

    def ours(tuner, *args):
        is_attention = tuner.site.startswith("fp8 attention")
        return [*tuner.candidates.values()][-1] if is_attention else choose(tuner, *args)

    monkeypatch.setattr(Autotuner, "choose", ours)
    return count_calls(monkeypatch, fp8_attention, "attention")


def optimize(pipe, *rules, extends=None, strict=True, **options):
    rule = {"quantize_attention": {"min_tokens": 8, **options}}
    return optpipe.optimize(pipe, {"extends": extends, "rules": [*rules, rule]}, strict=strict)


def note_of(applied):
    return applied.report["quantize_attention"].note


def assert_near(actual, expected):
    """But not equal, as it would be if nothing were quantized."""
    assert 3e-4 < distance(actual, expected) < FP8_BOUND


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, keys, options):
        q, k, v = self.q(x), self.k(x[:, :keys]), self.v(x[:, :keys])
        heads = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in (q, k, v))
        attended = functional.scaled_dot_product_attention(*heads, **options)
        return x + self.out(attended.transpose(1, 2).flatten(2))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, timestep, keys, options):
        for block in self.blocks:
            x = block(x, keys, options)
        return x


@torch.no_grad()
def call(model, tokens=20, keys=None, **options):
    x = torch.randn(2, tokens, 32, generator=torch.Generator().manual_seed(0))
    return model(x.to(model.blocks[0].out.bias.device), 0, keys, options)


def spoil(block):
    """Keys with a large part that the queries ignore, which takes all of fp8's digits."""
    with torch.no_grad():
        block.q.weight[1::2], block.q.bias[1::2] = -block.q.weight[::2], -block.q.bias[::2]
        block.k.weight += 100 * block.v.weight[::2].repeat_interleave(2, 0)


def test_it_keeps_the_contract_of_every_rule(device, in_fp8):
    pipe, bystander = tiny_pipeline().to(device), tiny_pipeline().to(device)
    expected, structure = generate(pipe), structure_of(pipe)
    applied = optimize(pipe)
    assert len(applied.report["quantize_attention"].sites) == 2
    assert torch.equal(generate(bystander), expected)
    assert not in_fp8

    actual = generate(pipe)
    assert_near(actual, expected)
    assert len(in_fp8) == 3 * 2
    assert re.search(r"transformer: 2 in fp8, least cosine 0\.99", note_of(applied))
    assert optimize(pipe) is applied
    assert torch.equal(generate(pipe), actual)

    applied.undo()
    assert torch.equal(generate(pipe), expected)
    assert structure_of(pipe) == structure


@pytest.mark.parametrize(
    "name",
    [
        *("FLUX", "PixArt", "Wan22"),
        *(pytest.param(n, marks=SWEEP) for n in ("SD3", "Flux2Klein", "ZImage", "QwenImage")),
    ],
)
def test_fused_blocks_leave_the_norm_and_rotary_to_the_kernel(device, monkeypatch, in_fp8, name):
    build, sample = EVERY[name]
    expected = sample(pipe := build().to(device), steps=3)
    applied = optimize(pipe, "concat_qkv", "fuse_kernels", min_cosine=None)
    rotations = count_calls(monkeypatch, rotary, "_dispatch")
    assert_near(sample(pipe, steps=3), expected)
    assert applied.report.tiers["transformer"] == "fused"
    assert in_fp8
    assert not rotations
    assert note_of(applied).count("in fp8") == 1 + (name == "Wan22")


@SWEEP
@pytest.mark.parametrize("name", ["CogView4", "HunyuanDiT", "CogVideoX", "LTXVideo"])
def test_models_that_run_their_own_blocks(device, in_fp8, name):
    build, sample = EVERY[name]
    expected = sample(pipe := build().to(device), steps=2)
    optimize(pipe)
    assert_near(sample(pipe, steps=2), expected)


@pytest.mark.parametrize("really", [False, pytest.param(True, marks=SWEEP)])
def test_compiled_blocks_share_one_build_whether_in_fp8_or_not(device, in_fp8, request, really):
    if not really:
        request.getfixturevalue("traced_only")
    model = randomize(Denoiser()).to(device)
    short = call(model, tokens=5)
    with optimize(model, exclude=[r"\.1$"]):
        expected = call(model), call(model, tokens=131)
    applied = optimize(model, COMPILED, exclude=[r"\.1$"])
    in_fp8.clear()
    assert_agrees(call(model), expected[0], 0.003)
    assert_agrees(call(model, tokens=131), expected[1], 0.003)
    assert_agrees(call(model, tokens=5), short)
    assert len(in_fp8) == 2 * 2
    assert (applied.report.tiers["model"], applied.stats.cache_misses) == ("generic", 1)

    again = optimize(model, COMPILED, min_tokens=100)
    call(model)
    assert (again.stats.cache_hits, again.stats.cache_misses, len(in_fp8)) == (1, 0, 4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"tokens": 7},
        {"keys": 12},
        {"is_causal": True},
        {"scale": 0.1},
        {"attn_mask": torch.arange(20).expand(20, 20) < 15},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_other_attention_is_left_as_it_is(device, in_fp8, arguments):
    model = randomize(Denoiser()).to(device)
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    expected = call(model, **arguments)
    applied = optimize(model)
    assert torch.equal(call(model, **arguments), expected)
    assert "no unmasked self-attention of 8 tokens or more" in note_of(applied)


def test_an_inaccurate_layer_stays_in_16_bits_from_its_first_input(device, in_fp8):
    model = randomize(Denoiser()).to(device)
    spoil(model.blocks[1])
    stock = call(model)
    with optimize(model, min_cosine=None):
        assert distance(call(model), stock) > FP8_BOUND
    with optimize(model, exclude=[r"\.1$"]):
        expected = call(model)
    applied = optimize(model)
    assert torch.equal(call(model), expected)
    assert "1 below min_cosine and so in 16 bits (model.blocks.1)" in note_of(applied)
    in_fp8.clear()
    assert torch.equal(call(model), expected)
    assert len(in_fp8) == 2


def test_a_kernel_that_gives_nan_is_never_used(device, monkeypatch):
    model = randomize(Denoiser()).to(device)
    expected = call(model)
    monkeypatch.setattr(fp8_attention, "attention", lambda q, *_: q.flatten(2) * torch.nan)
    optimize(model)
    assert torch.equal(call(model), expected)


def test_a_new_lora_or_a_much_larger_input_is_checked_afresh(device, monkeypatch, in_fp8):
    checks = count_calls(monkeypatch, fp8_attention, "in_16_bits")
    optimize(pipe := tiny_sd3().to(device))
    counts = []
    for size in (16, 16, 32, None):
        if size is None:
            pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_k"]))
        paint(pipe, steps=1, height=size or 16)
        counts.append(len(checks))
    assert counts == [times * counts[0] for times in (1, 1, 2, 3)]
    assert checks


@pytest.mark.parametrize(("name", "passes"), [("Wan", 2), ("Wan22", 2), ("CogVideoX", 1)])
def test_first_steps_counts_steps_and_not_passes_in_every_call(device, in_fp8, name, passes):
    build, sample = EVERY[name]
    optimize(pipe := build().to(device), first_steps=3)
    for calls in (1, 2):
        sample(pipe, steps=4)
        assert len(in_fp8) == calls * passes * LAYERS


def test_first_steps_counts_skipped_steps_too(device, in_fp8):
    build, sample = EVERY["CogVideoX"]
    applied = optimize(pipe := build().to(device), "cache_steps", first_steps=7)
    sample(pipe, steps=8)
    assert "skipped 0" not in applied.report["cache_steps"].note
    assert len(in_fp8) == LAYERS


@pytest.mark.parametrize("tier", ["fused", pytest.param("generic", marks=SWEEP)])
@pytest.mark.usefixtures("always_host_bound")
def test_graphs_tell_early_steps_from_late_ones(device, monkeypatch, request, in_fp8, tier):
    rules = ["fuse_kernels"]
    if tier == "generic":
        rules = [COMPILED]
        request.getfixturevalue("traced_only")
        if device == "cpu":
            fake_graphs.see_libraries(monkeypatch)
    build, sample = EVERY["Wan"]
    with optimize(pipe := build().to(device), *rules, first_steps=2):
        expected = sample(pipe, steps=4)
    applied = optimize(pipe, *rules, "cuda_graph", first_steps=2)
    for _ in range(2):
        assert_agrees(sample(pipe, steps=4), expected)
    assert applied.stats.captures == 2


@pytest.mark.parametrize("other", ["turbo", "offload"])
def test_it_composes(device, monkeypatch, in_fp8, other):
    profile = {"extends": "turbo", "rules": []}
    if other == "offload":
        if device == "cpu":
            fake_link.install(monkeypatch)
        profile = {"extends": "auto", "rules": [{"offload": {"device": device}}]}
    with optpipe.optimize(pipe := tiny_flux().to(device), profile):
        expected = paint(pipe, steps=6)
    optimize(pipe, *profile["rules"], extends=profile["extends"])
    assert_near(paint(pipe, steps=6), expected)


@pytest.mark.parametrize(("tokens", "is_taken"), [(4095, False), (4096, True)])
@torch.no_grad()
def test_turbo_takes_only_long_attention(device, in_fp8, tokens, is_taken):
    model = randomize(Denoiser()).to(device)
    optpipe.optimize(model, {"extends": "turbo", "rules": [{"compile_blocks": {"enabled": False}}]})
    model(torch.randn(1, tokens, 32, device=device), 0, None, {})
    assert bool(in_fp8) == is_taken


def test_gradients_are_stocks(device, in_fp8):
    model = randomize(Denoiser()).to(device)
    applied = optimize(model, strict=False)
    model(torch.ones(1, 20, 32, device=device), 0, None, {}).sum().backward()
    assert model.blocks[0].v.weight.grad.any()
    assert (len(in_fp8), applied.stats.fallbacks) == (0, 1)


def test_the_report_says_why_a_model_is_passed_over(monkeypatch):
    assert "has no fp8 attention" in note_of(optimize(tiny_pipeline(), "fuse_kernels"))
    assert "in one piece" in note_of(optimize(tiny_flux(), "compile"))
    monkeypatch.setattr(fp8_attention, "why_not_on", lambda _: "this GPU is too old")
    assert note_of(optimize(tiny_flux())) == "this GPU is too old"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_cosine": 1}, "between 0 and 1"),
        ({"first_steps": -1}, "at least 0"),
        ({"exclude": ["("]}, "invalid"),
        ({"exclude": ["layers"]}, r"matches no block. Their paths are model\.blocks\.0"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ProfileError, match=message):
        optimize(Denoiser(), **options)
