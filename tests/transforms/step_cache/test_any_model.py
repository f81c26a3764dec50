"""Step caching in a model's own forward. The oracle is stock, with the same estimate in hooks."""

import pytest
import torch
from diffusers import FirstBlockCacheConfig, FlowMatchEulerDiscreteScheduler
from torch.utils._pytree import tree_leaves, tree_map_only

import optpipe
from optpipe.transforms.step_cache.blocks import BlockPass
from tests.support.calls import assert_agrees, count_calls, distance
from tests.support.zoo_pipelines import PIPELINES

STEPS, SKIPPED = 8, (3, 5)
STACKS = {
    "Flux2Klein": ("transformer_blocks", "single_transformer_blocks"),
    "ZImage": ("layers",),
    "QwenImage": ("transformer_blocks",),
    "Wan": ("blocks",),
    "Sana": ("transformer_blocks",),
    "CogView4": ("transformer_blocks",),
    "HunyuanDiT": ("blocks",),
    "CogVideoX": ("transformer_blocks",),
    "LTXVideo": ("transformer_blocks",),
}


def caching(pipe, *rules, **options):
    profile = {"rules": [{"cache_steps": options}, *rules]}
    return optpipe.optimize(pipe, profile, strict=True)


def skip_with_hooks(model, stacks, passes):
    """Every block runs. On a skipped step the result of each stack is replaced by its estimate."""
    count, starts, residuals = [-1], {}, {}
    model.register_forward_pre_hook(lambda *_: count.__setitem__(0, count[0] + 1))

    def note_first(module, args, output):
        starts["streams"] = tree_leaves(output)

    def note_input(module, args, kwargs):
        starts["streams"] = [kwargs["hidden_states"]]

    def replace(module, args, output):
        step, branch = divmod(count[0], passes)
        known = residuals.setdefault((module, branch), {})
        if step not in SKIPPED:
            known[step] = list(map(torch.sub, tree_leaves(output), starts["streams"]))
            return None
        (earlier, olds), (later, news) = list(known.items())[-2:]
        slope = (step - later) / (later - earlier)
        estimates = zip(starts["streams"], olds, news, strict=True)
        streams = iter([h + new + slope * (new - old) for h, old, new in estimates])
        return tree_map_only(torch.Tensor, lambda _: next(streams), output)

    first, *others = (getattr(model, name) for name in stacks)
    first[0].register_forward_hook(note_first)
    for stack in others:
        stack[0].register_forward_pre_hook(note_input, with_kwargs=True)
    for stack in (first, *others):
        stack[-1].register_forward_hook(replace)


def count_passes(pipe, call):
    passes = []
    with pipe.transformer.register_forward_pre_hook(lambda *_: passes.append(1)):
        call(pipe, steps=2)
    return len(passes) // 2


@pytest.mark.parametrize("name", STACKS)
def test_it_makes_the_estimate_that_hooks_on_stock_make(name, monkeypatch):
    build, call = PIPELINES[name]
    stock, pipe = build(), build()
    exact = call(stock, steps=STEPS)
    skip_with_hooks(stock.transformer, STACKS[name], count_passes(stock, call))
    expected = call(stock, steps=STEPS)
    assert distance(expected, exact) > 1e-3
    if name == "ZImage":  # In so small a model, its refiners are as large as its main stack.
        layers = list(pipe.transformer.layers)
        monkeypatch.setattr("optpipe.transforms.blocks.main_blocks", lambda *_: layers)
    with caching(pipe) as applied:
        for _ in range(2):
            assert_agrees(call(pipe, steps=STEPS), expected)
        assert "skipped 2 of 8 steps" in applied.report["cache_steps"].note
    assert torch.equal(call(pipe, steps=STEPS), exact)


def count_runs(block):
    """Of a layer inside it, which a skipped block never reaches."""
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
    applied = caching(pipe)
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


@pytest.mark.usefixtures("no_fused_blocks")
def test_a_model_that_keeps_an_inner_result_skips_nothing():
    build, call = PIPELINES["Wan"]
    pipe, kept = build(), []
    blocks = pipe.transformer.blocks
    blocks.append(type(blocks[0])(blocks[0].norm1.normalized_shape[0], 32, 2).eval())
    blocks[1].register_forward_hook(lambda module, args, output: kept.append(output))
    pipe.transformer.norm_out.register_forward_hook(lambda module, args, output: output + kept[-1])
    exact, applied = call(pipe), caching(pipe)
    assert torch.equal(call(pipe), exact)
    assert "skipped 0 of 8 steps; transformer reads more" in applied.report["cache_steps"].note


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
    pipe, kept = build(), count_calls(monkeypatch, BlockPass, "keep")
    caching(pipe)
    options = {"callback_on_step_end_tensor_inputs": ["prompt_embeds"], "guidance_scale": 1}
    call(pipe, callback_on_step_end=change, **options)
    assert [this._step for (this,) in kept] == [0, 1, 2, 3, 4, 6, 7]


def test_timesteps_that_are_equal_in_16_bits_are_two_steps():
    build, call = PIPELINES["QwenImage"]
    pipe = build().to(torch.bfloat16)
    pipe.scheduler = FlowMatchEulerDiscreteScheduler(shift=100.0)
    applied = caching(pipe)
    call(pipe, steps=12, true_cfg_scale=1)
    assert len(pipe.scheduler.timesteps.bfloat16().unique()) < 12
    assert "skipped 4 of 12" in applied.report["cache_steps"].note


@pytest.mark.usefixtures("no_fused_blocks")
def test_a_pass_that_ends_before_its_last_block_is_not_skipped():
    def shorten(pipe, step, timestep, tensors):
        Shortened.stop = 3 if step >= 2 else None
        return {}

    class Shortened(torch.nn.ModuleList):
        stop = None

        def __iter__(self):
            return iter(list(self.children())[: self.stop])

    build, call = PIPELINES["Wan"]
    pipe = build()
    pipe.transformer.blocks = Shortened(pipe.transformer.blocks)
    exact = call(pipe, callback_on_step_end=shorten)
    Shortened.stop = None
    caching(pipe)
    assert torch.equal(call(pipe, callback_on_step_end=shorten), exact)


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
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True)
    assert torch.equal(call(pipe), expected)


@pytest.mark.usefixtures("traced_only", "no_fused_blocks")
@pytest.mark.parametrize("rule", [{"compile_blocks": {"cpu": True}}, {"compile": {"blocks": True}}])
def test_compiled_blocks_are_skipped_as_stock_ones_are(rule):
    build, call = PIPELINES["Wan"]
    with caching(pipe := build()):
        expected = call(pipe)
    applied = caching(pipe, rule)
    assert_agrees(call(pipe), expected)
    assert applied.stats.compiles == 1


def test_turbo_means_fp8_and_step_caching():
    build, call = PIPELINES["CogView4"]
    applied = optpipe.optimize(pipe := build(), "turbo")
    call(pipe)
    assert applied.report["quantize"].sites
    assert "skipped 2 of 8" in applied.report["cache_steps"].note
