"""Large-DiT's reference model and pipeline, and the rules on them."""

import copy

import diffusers
import peft
import pytest
import torch

import optpipe
from optpipe.kernels import FUSED
from optpipe.models import LargeDiTModel, LargeDiTPipeline
from optpipe.runtime.weights import joined_view
from tests.support.calls import assert_agrees, denoise, distance, generate
from tests.support.models import tiny_large_dit

VARIANTS = {
    "qk norm": {},
    "no qk norm": {"qk_norm": False},
    "grouped": {"num_kv_heads": 2},
    "one kv head, no sigma": {"num_kv_heads": 1, "qk_norm": False, "out_channels": 4},
}


def denoiser_kernels_on(device):
    """The CPU's fake for graphs cannot record Triton's interpreter."""
    rules = [{"fuse_kernels": {"vae": False}}, {"cuda_graph": {"enabled": device == "cuda"}}]
    return {"extends": "large_dit_fast", "rules": rules}


@pytest.mark.parametrize(
    ("width", "depth", "hidden", "billions"),
    [(1536, 16, 4096, 0.61), (3072, 32, 8192, 4.24), (4096, 32, 11008, 7.29)],
)
def test_published_sizes_and_the_cap_on_the_condition(width, depth, hidden, billions):
    with torch.device("meta"):
        model = LargeDiTModel(width, depth)
    assert round(model.num_parameters() / 1e9, 2) == billions
    assert model.blocks[0].feed_forward.up_proj.weight.shape == (hidden, width)
    assert model.blocks[0].modulation.weight.shape == (6 * width, 1024)


def test_a_model_wider_than_its_condition_is_optimized(device):
    pipe = tiny_large_dit(width=1040, num_layers=1, sample_size=4).to(device)
    assert pipe.transformer.condition_embedder.label_embedder.embedding_dim == 1024
    expected = generate(pipe, steps=2)
    optpipe.optimize(pipe, "large_dit_fast", strict=True)
    assert_agrees(generate(pipe, steps=2), expected)


def test_a_kv_head_serves_consecutive_query_heads():
    grouped, full = tiny_large_dit(num_kv_heads=2).transformer, tiny_large_dit().transformer
    weights = grouped.state_dict()
    for key, value in weights.items():
        if any(name in key for name in ("to_k", "to_v", "norm_k")):
            weights[key] = value.unflatten(0, (2, 12))[[0, 0, 1, 1]].flatten(0, 1)
    full.load_state_dict(weights)
    assert_agrees(denoise(grouped), denoise(full), 1e-5)


def test_without_qk_norm_the_projections_go_straight_to_rotary():
    normed, bare = tiny_large_dit().transformer, tiny_large_dit(qk_norm=False).transformer
    bare.load_state_dict({k: v for k, v in normed.state_dict().items() if "n.norm_" not in k})
    assert distance(denoise(bare), denoise(normed)) > 0.01
    for block in normed.blocks:
        for norm in (block.attention.norm_q, block.attention.norm_k):
            norm.register_forward_hook(lambda module, inputs, output: inputs[0])
    assert torch.equal(denoise(bare), denoise(normed))


@pytest.mark.parametrize("guidance", [1.0, 4.0])
def test_the_loop_is_diffusers_but_for_the_unguided_fourth_channel(guidance):
    pipe = tiny_large_dit()
    images = generate(pipe, (3, 7), guidance=guidance)

    def equalize_fourth_channel(module, inputs, output):
        output.sample[-2:, 3] = output.sample[:2, 3].clone()

    pipe.transformer.register_forward_hook(equalize_fourth_channel)
    assert_agrees(
        generate(diffusers.DiTPipeline(**pipe.components), (3, 7), guidance=guidance), images
    )


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_every_kernel_runs_and_the_result_is_stock(triton_device, monkeypatch, config):
    pipe = tiny_large_dit(sample_size=4, **config).to(triton_device)
    expected = generate(pipe, steps=2)
    launches = []
    for kernel in (FUSED.gated_adaptive_norm, FUSED.rotary, FUSED.swiglu):

        def counted(*args, name=kernel.name, launcher=kernel.launcher):
            launches.append(name)
            return launcher(*args)

        monkeypatch.setattr(kernel, "launcher", counted)
    optpipe.optimize(pipe, denoiser_kernels_on(triton_device), strict=True)
    assert_agrees(generate(pipe, steps=2), expected)
    assert set(launches) == {"gated_adaptive_norm", "rotary", "swiglu"}


@pytest.mark.parametrize("rule", ["concat_qkv", "simplify_blocks", "cuda_graph"])
def test_each_rule_works_alone(device, rule):
    pipe = tiny_large_dit().to(device)
    expected = generate(pipe)
    optpipe.optimize(pipe, {"rules": [rule]}, strict=True)
    with torch.inference_mode():
        assert_agrees(generate(pipe), expected)


def test_a_block_runs_four_matmuls_and_undo_restores_it(device, monkeypatch):
    pipe = tiny_large_dit(num_kv_heads=2).to(device)
    model, weights, expected = pipe.transformer, pipe.transformer.state_dict(), generate(pipe)
    weights = copy.deepcopy(weights)
    gate_and_up = [p.weight for p in list(model.blocks[0].feed_forward.children())[:2]]
    shapes, linear = [], torch.nn.functional.linear

    def recorded(x, weight, bias=None):
        shapes.extend([tuple(weight.shape)] * (x.ndim == 3))
        return linear(x, weight, bias)

    with optpipe.optimize(pipe, {"rules": ["concat_qkv", "fuse_kernels"]}):
        assert joined_view(gate_and_up) is not None
        monkeypatch.setattr(torch.nn.functional, "linear", recorded)
        denoise(model)
    assert shapes[1:-1] == [(96, 48), (48, 48), (160, 48), (48, 80)] * 2
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert type(pipe) is LargeDiTPipeline and torch.equal(generate(pipe), expected)


def test_no_value_of_a_call_is_baked_in(device):
    stock, fast = (tiny_large_dit(num_classes=10).to(device) for _ in range(2))
    applied = optpipe.optimize(fast, "large_dit_fast", strict=True)
    calls = [{}, {"guidance": 2.0, "labels": (9,), "seed": 1}, {"guidance": 1.0}]
    for call in (*calls, {"labels": (1, 2), "steps": 2}, {}):
        assert_agrees(generate(fast, **call), generate(stock, **call))
    assert "whole loop" in applied.report["cuda_graph"].note
    for pipe in (stock, fast):
        with pytest.raises(optpipe.OptpipeError, match="must lie in 0..10"):
            generate(pipe, (11,))

    latents = torch.randn(1, 4, 4, 12, device=device)
    arguments = latents, torch.tensor([0.5], device=device), torch.tensor([2], device=device)
    with torch.no_grad():
        assert_agrees(fast.transformer(*arguments).sample, stock.transformer(*arguments).sample)


def add_lora(pipe):
    torch.manual_seed(0)
    targets = ["to_k", "up_proj", "down_proj", "modulation"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    peft.inject_adapter_in_model(config, pipe.transformer)


def use_the_authors_scheduler(pipe):
    pipe.scheduler = diffusers.DDPMScheduler(variance_type="learned_range", clip_sample=False)


CHANGES = {
    "weights": lambda pipe: pipe.transformer.load_state_dict(
        tiny_large_dit(seed=1).transformer.state_dict()
    ),
    "cast": lambda pipe: pipe.to(torch.bfloat16).to(torch.float32),
    "lora": add_lora,
    "scheduler": use_the_authors_scheduler,
    "eps": lambda pipe: setattr(pipe.transformer.blocks[0].attention.norm_k, "eps", 10.0),
    "norm": lambda pipe: setattr(
        pipe.transformer.blocks[1].attention, "norm_q", torch.nn.Tanh().eval()
    ),
    "hook": lambda pipe: pipe.transformer.blocks[0].feed_forward.up_proj.register_forward_hook(
        lambda module, inputs, output: 3 * output
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_after_a_capture_give_stock_results(device, change):
    stock, fast = tiny_large_dit().to(device), tiny_large_dit().to(device)
    optpipe.optimize(fast, "large_dit_fast")
    before = generate(fast)
    change(stock)
    change(fast)
    expected = generate(stock)
    assert distance(expected, before) > 0.001
    assert_agrees(generate(fast), expected)


def test_the_authors_scheduler_gets_the_learned_variance():
    pipe = tiny_large_dit()
    use_the_authors_scheduler(pipe)
    before = generate(pipe)
    pipe.transformer.proj_out.bias.data.view(4, 8)[:, 4:] += 1
    assert distance(generate(pipe), before) > 0.001


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_error_is_within_stocks(device, dtype):
    """On a GPU, 256 tokens and heads of 48 take the attention kernel too."""
    pipe = tiny_large_dit(width=96, num_attention_heads=2, sample_size=32).to(device, dtype)
    exact = denoise(copy.deepcopy(pipe.transformer).float(), size=32)
    stock = denoise(pipe.transformer, size=32)
    optpipe.optimize(pipe, "large_dit_fast", strict=True)
    assert distance(denoise(pipe.transformer, size=32), exact) < 1.5 * distance(stock, exact)


def test_it_is_traced_with_its_kernels_inside(device):
    model = tiny_large_dit(num_layers=1, num_kv_heads=2).transformer.to(device)
    inputs = torch.randn(2, 4, 8, 8, device=device), *torch.tensor([[9, 9], [3, 4]], device=device)
    with torch.no_grad():
        expected = model(*inputs).sample
        optpipe.optimize(model, {"rules": ["fuse_kernels"]})
        exported = torch.export.export(model, inputs, {"return_dict": False}, strict=True)
        assert_agrees(exported.module()(*inputs, return_dict=False)[0], expected)
    assert all(f"optpipe.{name}" in str(exported.graph) for name in ("rotary", "swiglu"))


def test_a_scheduler_copied_from_the_authors_gets_no_variance():
    pipe = tiny_large_dit()
    expected = generate(pipe)
    use_the_authors_scheduler(pipe)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    assert torch.equal(generate(pipe), expected)


def test_a_missing_variance_and_a_bare_label_are_explained():
    pipe = tiny_large_dit(out_channels=4)
    with pytest.raises(optpipe.OptpipeError, match="must be a list"):
        pipe(class_labels=3)
    use_the_authors_scheduler(pipe)
    with pytest.raises(optpipe.OptpipeError, match="predicts none"):
        generate(pipe)
