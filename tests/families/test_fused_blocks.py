"""What users do with FLUX.2, Z-Image, Qwen-Image and Wan, through their pipelines, beside stock."""

import copy
import sys
from collections import Counter
from functools import partial
from itertools import product
from operator import attrgetter

import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from diffusers.modular_pipelines.wan.modular_blocks_wan import WanCoreDenoiseStep
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

import optpipe
from optpipe.families.shared.blocks import BlockLayers
from tests.conftest import needs_fp8
from tests.runtime.test_lora import lora_for
from tests.support import block_variants, zoo
from tests.support.block_pipelines import BLOCK_PIPELINES, KLEIN_KV
from tests.support.calls import FP8_BOUND, assert_agrees, count_calls, distance
from tests.support.forecasts import count_passes, forecast_with_hooks
from tests.support.zoo_pipelines import prompts

FAMILIES = "Flux2Klein", "ZImage", "QwenImage", "Wan"
HOISTED = {
    "Flux2Klein": ("context_embedder",),
    "ZImage": ("cap_embedder.1", "context_refiner.1.feed_forward.w2"),
    "QwenImage": ("txt_in", "transformer_blocks.1.img_mod.1", "transformer_blocks.1.txt_mod.1"),
    "Wan": ("condition_embedder.text_embedder.linear_1", "blocks.1.attn2.to_k"),
}
BLOCKS = {"ZImage": "layers", "Wan": "blocks"}
ON_A_CPU = {"extends": "auto", "rules": [{"compile_blocks": {"cpu": True}}]}
HOISTING = {"rules": ["concat_qkv", "hoist_conditioning"]}
MAX_LAG = "optpipe.transforms.cuda_graphs.host_bound._MAX_LAG"
families = pytest.mark.parametrize("name", FAMILIES)
pytestmark = pytest.mark.usefixtures("always_host_bound")


@pytest.fixture
def twins(device, name):
    """Two equal pipelines, and their call."""
    build, call = BLOCK_PIPELINES[name]
    return build().to(device), build().to(device), partial(call, steps=2)


def blocks_of(pipe, name):
    return getattr(pipe.transformer, BLOCKS.get(name, "transformer_blocks"))


def is_captured(name, device):
    """With a mask, Qwen-Image's forward copies from the host, which a real graph cannot."""
    return device == "cpu" or name != "QwenImage"


def other_prompts(pipe, name):
    """Of the same shape, so that only their values tell them apart."""
    given = {word: embeds.flip(-1) for word, embeds in prompts(pipe).items()}
    return {word: list(embeds) for word, embeds in given.items()} if name == "ZImage" else given


def scaled(name, scale):
    return {"joint_attention_kwargs" if name == "ZImage" else "attention_kwargs": {"scale": scale}}


class Arguments:
    """In a pipeline's place, it returns what the pipeline would have been given."""

    def __init__(self, pipe):
        self.device, self.transformer = pipe.device, pipe.transformer

    def __call__(self, **arguments):
        return [arguments]


class Readers(TorchFunctionMode):
    """Counts the matmuls that read each weight. A hook would bring back the stock pass."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            self.counts[args[1].data_ptr()] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", BLOCK_PIPELINES)
def test_a_pipeline_gives_stocks_result_and_undo_leaves_stock(device, name):
    build, call = BLOCK_PIPELINES[name]
    pipe = build().to(device)
    expected = call(pipe, steps=5)
    with optpipe.optimize(pipe, "auto", strict=True) as applied:
        assert_agrees(call(pipe, steps=5), expected)
        tiers = applied.report.tiers
        assert tiers["transformer"] == tiers.get("controlnet", "fused") == "fused"
    assert not any("forward" in vars(module) for module in pipe.transformer.modules())


@pytest.mark.parametrize("name", [*FAMILIES, "Z-Image, ControlNet"])
def test_no_processor_runs_until_undo(twins, monkeypatch):
    pipe, _, call = twins
    model = getattr(pipe, "controlnet", pipe.transformer)
    kinds = {type(m.processor) for m in model.modules() if hasattr(m, "processor")}
    # A patched processor would bring back the stock pass, so its attention is counted instead.
    homes = {sys.modules[kind.__module__] for kind in kinds}
    attended = [count_calls(monkeypatch, home, "dispatch_attention_fn") for home in homes]
    with optpipe.optimize(pipe, "auto", strict=True):
        call(pipe)
    assert not any(attended)
    call(pipe)
    assert all(attended)


@families
def test_what_the_steps_share_is_computed_once_for_each_branch(twins, name):
    pipe, stock, call = twins

    def reads(each, steps):
        with Readers() as readers:
            call(each, steps=steps)
        weights = (attrgetter(path)(each.transformer).weight for path in HOISTED[name])
        return [readers.counts[weight.data_ptr()] for weight in weights]

    optpipe.optimize(pipe, HOISTING, strict=True)
    once = reads(stock, 1)
    assert min(once) > 0
    assert reads(pipe, 3) == ([2, 1, 1] if name == "QwenImage" else once)


@families
def test_nothing_of_one_call_reaches_the_next(twins, name):
    pipe, stock, call = twins
    optpipe.optimize(pipe, "auto", strict=True)
    first = call(pipe, steps=3)
    for other in (other_prompts(pipe, name), {"height": 96, "width": 64}):
        assert_agrees(call(pipe, **other), call(stock, **other))
    assert_agrees(call(pipe, steps=3), first, 1e-5)
    for each in (pipe, stock):
        for path in HOISTED[name]:
            attrgetter(path)(each.transformer).weight.data.neg_()
    assert_agrees(call(pipe), call(stock))


@families
def test_a_callback_may_change_the_prompt_and_a_weight(twins, name):
    def change(each, step, timestep, tensors):
        if step == 0:
            return {"prompt_embeds": other_prompts(each, name)["prompt_embeds"]}
        for path in HOISTED[name]:
            attrgetter(path)(each.transformer).weight.data.neg_()
        return {}

    pipe, stock, call = twins
    optpipe.optimize(pipe, "auto", strict=True)
    assert_agrees(*(call(each, steps=3, callback_on_step_end=change) for each in (pipe, stock)))


class NegatesKeys(diffusers.ModularPipelineBlocks):
    def __call__(self, components, state, i, t):
        components.transformer.blocks[1].attn2.to_k.weight.data.neg_()
        return components, state


@pytest.mark.parametrize("name", ["Wan"])
@pytest.mark.parametrize("own", [{}, {"own": NegatesKeys()}], ids=["stock", "own"])
def test_a_modular_pipeline_hoists_unless_it_has_a_block_of_the_users(twins, own):
    def modular(source):
        blocks = WanCoreDenoiseStep()
        blocks.sub_blocks["denoise"].sub_blocks.update(own)
        built = blocks.init_pipeline()
        built.update_components(transformer=source.transformer, scheduler=source.scheduler)
        return built

    def call(each):
        size = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 3}
        return each(**prompts(each), **size, generator=torch.manual_seed(0), output="latents")

    pipe, stock = map(modular, twins[:2])
    optpipe.optimize(pipe, HOISTING, strict=True)
    with Readers() as readers:
        assert_agrees(call(pipe), call(stock))
    weight = pipe.transformer.condition_embedder.text_embedder.linear_1.weight
    assert readers.counts[weight.data_ptr()] == (6 if own else 2)


@pytest.mark.parametrize("name", ["QwenImage", "Qwen-Image, from an image"])
def test_modulation_is_hoisted_in_parts(twins, monkeypatch):
    monkeypatch.setattr("optpipe.families.qwen_image.fused.HOISTED_ROWS", 4)
    pipe, stock, call = twins
    call = partial(call, steps=5, num_images_per_prompt=2)
    optpipe.optimize(pipe, HOISTING, strict=True)
    with Readers() as readers:
        assert_agrees(call(pipe), call(stock))
    weight = pipe.transformer.transformer_blocks[0].img_mod[1].weight
    assert readers.counts[weight.data_ptr()] == (pipe.num_timesteps + 1) // 2


@pytest.mark.parametrize(
    ("name", "is_loaded_first"), [*product(FAMILIES, [False]), ("QwenImage", True), ("Wan", True)]
)
def test_a_lora_on_every_layer(twins, name, is_loaded_first):
    pipe, stock, call = twins
    first, second = lora_for(stock.transformer, 1, ""), lora_for(stock.transformer, 2, "to_k")
    seen = [call(stock)]

    def after(change, is_new=True, **arguments):
        change(stock), change(pipe)
        optpipe.optimize(pipe, "auto", strict=True)  # Only the first time does anything.
        seen.append(call(pipe, **arguments))
        assert_agrees(seen[-1], call(stock, **arguments))
        assert (distance(seen[-1], seen[-2]) > 1e-3) == is_new

    if not is_loaded_first:
        after(lambda each: None, is_new=False)
    after(lambda each: each.load_lora_weights(dict(first), adapter_name="a"))
    if is_loaded_first:
        after(lambda each: each.fuse_lora(lora_scale=0.5))
        after(lambda each: each.unload_lora_weights(), is_new=False)
        return
    after(lambda each: None, **scaled(name, 0.3))
    after(lambda each: each.load_lora_weights(dict(second), adapter_name="b"))
    after(lambda each: each.unload_lora_weights())
    assert_agrees(seen[-1], seen[0])


@pytest.mark.parametrize("name", [*FAMILIES, "Z-Image, ControlNet", "Wan, from an image"])
@pytest.mark.parametrize("kind", [pytest.param("fp8", marks=needs_fp8), "int8"])
def test_quantized_layers_give_what_they_do_in_stock_blocks(twins, name, kind):
    pipe, stock, call = twins
    scale = "true_cfg_scale" if name == "QwenImage" else "guidance_scale"
    call = partial(call, **{scale: 0})  # Guidance would multiply the error.
    exact, rule = call(stock), {"quantize": {"format": kind}}
    optpipe.optimize(stock, {"rules": [rule]}, strict=True)
    optpipe.optimize(pipe, {"extends": "auto", "rules": [rule]}, strict=True)
    error = distance(call(stock), exact)
    assert 0 < distance(call(pipe), exact) < 1.5 * error < 2 * FP8_BOUND


@needs_fp8
@pytest.mark.parametrize("name", [*FAMILIES, "Qwen-Image, ControlNet", "Z-Image, ControlNet"])
def test_turbo_skips_steps(twins):
    pipe, stock, call = twins
    applied = optpipe.optimize(pipe, "turbo", strict=True)
    forecast_with_hooks(stock.transformer, {3}, 6, count_passes(stock, call))
    assert 0 < distance(call(pipe, steps=6), call(stock, steps=6)) < 0.45
    assert "skipped 1 of 6" in applied.report["cache_steps"].note
    assert applied.report.tiers["transformer"] == "fused"


@pytest.mark.parametrize(("name", "why"), [*product(FAMILIES, ["profile"]), ("Wan", "variant")])
@pytest.mark.usefixtures("traced_only")
@pytest.mark.sweep
def test_the_generic_tier_skips_the_same_steps(twins, why):
    pipe, fused, call = twins
    rules = [*ON_A_CPU["rules"], {"quantize": {"enabled": False}}]
    optpipe.optimize(fused, {"extends": "turbo", "rules": rules}, strict=True)
    if why == "variant":
        pipe.transformer.fuse_qkv_projections()
    else:
        off = "simplify_blocks", "hoist_conditioning", "fuse_kernels"
        rules += [{rule: {"enabled": False}} for rule in off]
        rules.append({"cache_steps": {"hoist": False}})
    applied = optpipe.optimize(pipe, {"extends": "turbo", "rules": rules})
    assert_agrees(call(pipe, steps=6), call(fused, steps=6))
    assert "skipped 1 of 6" in applied.report["cache_steps"].note
    assert applied.report.tiers["transformer"] == "generic"


@pytest.mark.parametrize("name", ["QwenImage"])
def test_modulation_is_right_when_the_scheduler_keeps_no_count(twins, monkeypatch):
    pipe, stock, call = twins
    optpipe.optimize(pipe, "auto", strict=True)
    stuck = "optpipe.families.qwen_image.fused.place_of"
    monkeypatch.setattr(stuck, lambda pipe: (pipe.scheduler.timesteps, 0))
    assert_agrees(call(pipe, steps=3), call(stock, steps=3))


@families
def test_one_graph_serves_every_pass(twins, name, device):
    pipe, stock, call = twins
    applied = optpipe.optimize(pipe, "auto", strict=True)
    call(pipe, steps=1)
    assert applied.stats.captures == 0
    applied.warmup(**call(Arguments(pipe), steps=5))
    for other in (other_prompts(pipe, name), {"height": 32, "steps": 5}):
        assert_agrees(call(pipe, **other), call(stock, **other))
    assert applied.stats.captures == is_captured(name, device)


@pytest.mark.parametrize("name", ["Wan"])
def test_a_busy_gpu_gets_no_graph(twins, monkeypatch):
    monkeypatch.setattr(MAX_LAG, -1)
    pipe, _, call = twins
    applied = optpipe.optimize(pipe, "auto", strict=True)
    call(pipe, steps=5)
    assert applied.stats.captures == 0
    assert "kept busy" in applied.report["cuda_graph"].note


@families
def test_copies_checkpoints_and_shared_pipelines(twins, name, tmp_path, device):
    pipe, stock, call = twins
    expected = call(stock)
    optpipe.optimize(pipe, "auto", strict=True)
    call(pipe)
    assert torch.equal(call(copy.deepcopy(pipe)), expected)
    assert_agrees(call(type(stock).from_pipe(pipe)), expected)
    pipe.transformer.save_pretrained(tmp_path)
    saved = type(pipe.transformer).from_pretrained(tmp_path).to(device).state_dict()
    torch.testing.assert_close(saved, stock.transformer.state_dict(), rtol=0, atol=0)


def offload_blocks(pipe):
    apply_group_offloading(pipe.transformer, pipe.device, num_blocks_per_group=1)


@pytest.mark.parametrize(("name", "is_first"), [*product(FAMILIES, [False]), ("ZImage", True)])
def test_offloading(twins, is_first):
    pipe, stock, call = twins
    steps = [offload_blocks, optpipe.optimize]
    for step in steps if is_first else steps[::-1]:
        step(pipe)
    assert_agrees(call(pipe, steps=3), call(stock, steps=3))


@pytest.mark.parametrize(("name", "is_first"), [("Wan", True), ("Wan", False), ("ZImage", False)])
def test_the_users_compiler_builds_each_kind_of_block_once(twins, name, is_first):
    def compile_blocks(pipe):
        pipe.transformer.compile_repeated_blocks(
            backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
        )

    torch.compiler.reset()
    (pipe, stock, call), graphs = twins, []
    steps = [compile_blocks, optpipe.optimize]
    for step in steps if is_first else steps[::-1]:
        step(pipe)
    assert_agrees(call(pipe), call(stock))
    assert len(graphs) == (3 if name == "ZImage" else 1)


@pytest.mark.parametrize("name", ["Wan"])
@pytest.mark.usefixtures("traced_only")
def test_the_compile_rule_traces_stock_blocks(twins):
    pipe, stock, call = twins
    rule = {"compile": {"blocks": True, "components": ["transformer"]}}
    applied = optpipe.optimize(pipe, {"rules": [*HOISTING["rules"], rule]}, strict=True)
    assert_agrees(call(pipe), call(stock))
    assert applied.stats.compiles


@families
def test_an_attention_back_end_is_used_however_it_was_chosen(twins, monkeypatch):
    pipe, stock, call = twins
    monkeypatch.setitem(_AttentionBackendRegistry._backends, "flex", lambda query, **_: 0 * query)
    active = _AttentionBackendRegistry._active_backend
    monkeypatch.setattr(_AttentionBackendRegistry, "_active_backend", active)
    optpipe.optimize(pipe, "auto", strict=True)
    native = call(pipe, steps=5)
    with diffusers.attention_backend("flex"):
        assert_agrees(call(pipe), expected := call(stock))
    assert distance(expected, native) > 0.01
    pipe.transformer.set_attention_backend("flex")
    _AttentionBackendRegistry._active_backend = active  # Some releases set it too.
    assert_agrees(call(pipe), expected)


@pytest.mark.parametrize(
    ("variant", "layer"),
    [
        ("klein", "transformer_blocks.0.ff_context.linear_out"),
        ("klein", "single_transformer_blocks.0.attn.to_out"),
        ("Qwen-Image", "transformer_blocks.0.txt_mlp.net.2"),
        ("Qwen-Image", "transformer_blocks.0.img_mlp.net.2"),
    ],
)
def test_float16_is_clipped_where_stock_clips_it(device, monkeypatch, variant, layer):
    model = block_variants.build(variant, device, torch.float16)
    weight = model.get_submodule(layer).weight.data
    weight[0], weight[0, -4:] = 0, 60000
    expected = block_variants.denoise(variant, model, torch.float16)
    assert expected.isfinite().all()
    with optpipe.optimize(model, {"rules": ["concat_qkv", "fuse_kernels"]}, strict=True):
        assert_agrees(block_variants.denoise(variant, model, torch.float16), expected, 0.02)
        monkeypatch.setattr(BlockLayers, "_clipped", lambda self, stream: stream)
        assert block_variants.denoise(variant, model, torch.float16).isnan().any()


def negated(method):
    """So that a fused block in its place would show."""
    return lambda *args, **kwargs: tree_map(torch.neg, method(*args, **kwargs))


def subclass_of(instance, method):
    kind = type(instance)
    instance.__class__ = type("Own", (kind,), {method: negated(getattr(kind, method))})


CHANGES = {
    "joined": lambda pipe, block: pipe.transformer.fuse_qkv_projections(),
    "a processor": lambda pipe, block: subclass_of(
        next(m.processor for m in block.modules() if hasattr(m, "processor")), "__call__"
    ),
    "a block": lambda pipe, block: subclass_of(block, "forward"),
    "more modulation": lambda pipe, block: block.img_mod.append(torch.nn.Tanh()),
    "less modulation": lambda pipe, block: setattr(block, "img_mod", block.img_mod[1]),
}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *product(FAMILIES, ["a processor", "a block"]),
        *product(["Flux2Klein", "Wan"], ["joined"]),
        *product(["QwenImage"], ["more modulation", "less modulation"]),
    ],
)
def test_another_block_is_not_fused(twins, name, change):
    pipe, stock, call = twins
    applied = optpipe.optimize(pipe, "auto")
    for each in (pipe, stock):
        CHANGES[change](each, blocks_of(each, name)[1])
    assert_agrees(call(pipe), call(stock))
    assert applied.stats.fallbacks
    applied.undo()
    assert optpipe.optimize(pipe, ON_A_CPU).report.tiers["transformer"] == "generic"


@families
def test_a_forward_patched_into_the_blocks_class_runs(twins, name, monkeypatch):
    pipe, stock, call = twins
    before, applied = call(stock), optpipe.optimize(pipe, "auto")
    kind = type(blocks_of(pipe, name)[0])
    monkeypatch.setattr(kind, "forward", negated(kind.forward))
    assert_agrees(call(pipe), call(stock))
    assert distance(call(stock), before) > 0.01
    assert applied.stats.fallbacks


@pytest.mark.usefixtures("traced_only")
def test_kleins_cache_of_reference_images(device):
    build, call = KLEIN_KV
    pipe = build().to(device)
    expected = call(pipe, steps=2)
    applied = optpipe.optimize(pipe, ON_A_CPU)
    assert_agrees(call(pipe, steps=2), expected)
    assert applied.report.tiers["transformer"] == "generic"


def test_no_graph_hands_out_one_cache_of_reference_images_twice(device):
    build, call = KLEIN_KV
    expected = call(pipe := build().to(device), steps=2)
    optpipe.optimize(pipe, {"rules": ["cuda_graph"]})
    for _ in range(3):
        assert_agrees(call(pipe, steps=2), expected)


@pytest.mark.parametrize("name", ["WanVACETransformer3DModel", "QwenImage21Transformer2DModel"])
def test_a_relative_gets_the_generic_tier(name):
    """The sweep holds their results to stock's."""
    assert optpipe.optimize(zoo.build(name), ON_A_CPU).report.tiers == {"model": "generic"}
