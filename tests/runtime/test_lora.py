"""LoRA through diffusers' own methods, after optimizing and capturing, beside a stock twin."""

import copy

import diffusers
import peft
import pytest
import torch

import optpipe
from tests.conftest import needs_fp8
from tests.support.calls import FP8_BOUND, assert_agrees, distance
from tests.support.text_to_image import paint, prompt_for, tiny_flux, tiny_pixart, tiny_sd3
from tests.support.unets import tiny_sd

joint_families = pytest.mark.parametrize("build", [tiny_flux, tiny_sd3], ids=["flux", "sd3"])
EVERYWHERE = "to_q", "add_k_proj", "to_out.0", "net.0.proj", "linear", "proj_mlp", "proj_out"
FP8 = {"extends": "turbo", "rules": [{"cache_steps": {"enabled": False}}]}


def lora_for(model, seed, endings=(*EVERYWHERE, "context_embedder")):
    generator, state = torch.Generator().manual_seed(seed), {}
    for path, layer in model.named_modules(prefix="transformer"):
        if isinstance(layer, torch.nn.Linear) and path.endswith(endings):
            shapes = {"A": (2, layer.in_features), "B": (layer.out_features, 2)}
            for part, shape in shapes.items():
                state[f"{path}.lora_{part}.weight"] = torch.randn(shape, generator=generator) / 6
    return state


@joint_families
def test_loading_swapping_scaling_fusing_and_unloading(device, build):
    stock, pipe = build().to(device), build().to(device)
    first, second = lora_for(stock.transformer, 1), lora_for(stock.transformer, 2, ("to_k",))
    weights = copy.deepcopy(stock.transformer.state_dict())
    applied = optpipe.optimize(pipe, "auto", strict=True)
    seen = [paint(pipe, steps=2)]

    def after(change, is_new=True, **arguments):
        change(stock), change(pipe)
        seen.append(paint(pipe, steps=2, **arguments))
        assert_agrees(seen[-1], paint(stock, steps=2, **arguments))
        assert (distance(seen[-1], seen[-2]) > 1e-3) == is_new

    after(lambda each: each.load_lora_weights(dict(first), adapter_name="a"))
    compiles = applied.stats.compiles
    for scale in (0.7, 0.3):
        after(lambda each: None, joint_attention_kwargs={"scale": scale})
    captures = applied.stats.captures
    paint(pipe, steps=2, joint_attention_kwargs={"scale": 0.7})
    assert applied.stats.captures == captures
    after(lambda each: each.load_lora_weights(dict(second), adapter_name="b"))
    after(lambda each: each.set_adapters(["a", "b"], [0.5, 2.0]))
    after(lambda each: each.disable_lora())
    after(lambda each: each.unload_lora_weights(), is_new=False)
    torch.testing.assert_close(pipe.transformer.state_dict(), weights, rtol=0, atol=0)

    after(lambda each: each.load_lora_weights(dict(first), adapter_name="a"))
    other = lora_for(build().transformer, 3)
    after(lambda each: each.load_lora_weights(dict(other), adapter_name="a", hotswap=True))
    after(lambda each: each.fuse_lora(lora_scale=0.5, safe_fusing=True))
    after(lambda each: each.unload_lora_weights(), is_new=False)
    fused = pipe.transformer.state_dict(), stock.transformer.state_dict()
    torch.testing.assert_close(*fused, rtol=0, atol=0)
    assert applied.stats.compiles == compiles


def test_pixart_takes_a_lora_through_peft(device):
    stock, pipe = tiny_pixart().to(device), tiny_pixart().to(device)
    optpipe.optimize(pipe, "auto", strict=True)
    before = paint(pipe)
    for each in (stock, pipe):
        torch.manual_seed(0)
        targets = ["to_k", "to_q", "proj", "linear_1"]
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        peft.inject_adapter_in_model(config, each.transformer).eval()
    assert_agrees(paint(pipe), paint(stock))
    assert distance(paint(pipe), before) > 0.01


@needs_fp8
@joint_families
def test_on_quantized_layers_it_runs_unfused_and_fusing_is_refused(device, build):
    stock, pipe = build().to(device), build().to(device)
    lora = lora_for(stock.transformer, 1)
    optpipe.optimize(pipe, FP8, strict=True)
    before = paint(pipe)
    for each in (stock, pipe):
        each.load_lora_weights(dict(lora))
    adapted = paint(pipe)
    assert distance(adapted, paint(stock)) < FP8_BOUND < distance(adapted, before)
    with pytest.raises(optpipe.OptpipeError, match="cannot be fused"):
        pipe.fuse_lora()
    assert_agrees(paint(pipe), adapted, 1e-3)
    pipe.unload_lora_weights()
    assert_agrees(paint(pipe), before, 1e-3)


@needs_fp8
def test_from_pipe_takes_a_quantized_denoiser_which_still_refuses_fusing(device):
    stock, pipe = tiny_flux().to(device), tiny_flux().to(device)
    applied = optpipe.optimize(pipe, FP8)
    other = diffusers.FluxPipeline.from_pipe(pipe)
    assert other.transformer is pipe.transformer
    assert 1e-3 < distance(paint(other), paint(stock)) < FP8_BOUND
    for each in (stock, other):
        each.load_lora_weights(lora_for(tiny_flux().transformer, 1))
    with pytest.raises(optpipe.OptpipeError, match="cannot be fused"):
        other.fuse_lora()
    applied.undo()
    stock.fuse_lora(), other.fuse_lora()
    assert torch.equal(paint(other), paint(stock))


def paint_from_control(pipe):
    torch.manual_seed(0)  # The VAE samples the control image's latents.
    arguments = prompt_for(pipe, negative=False) | {"control_image": torch.rand(1, 3, 16, 16)}
    return pipe(**arguments, height=16, width=16, num_inference_steps=2, output_type="pt").images


@needs_fp8
@pytest.mark.parametrize("keep", [True, False])
def test_a_control_lora_widens_a_quantized_layer(device, keep):
    stock, pipe = (tiny_flux(0, diffusers.FluxControlPipeline).to(device) for _ in range(2))
    lora = lora_for(tiny_flux(in_channels=32).transformer, 1, ("x_embedder", "to_q"))
    every_layer = {"extends": "auto", "rules": [{"quantize": {"exclude_sensitive": False}}]}
    applied = optpipe.optimize(pipe, every_layer, strict=True, keep_originals=keep)
    assert "transformer.x_embedder" in applied.report["quantize"].sites
    for _ in range(2):
        for each in (stock, pipe):
            each.load_lora_weights(dict(lora))
        assert_agrees(paint_from_control(pipe), paint_from_control(stock), FP8_BOUND)
        for each in (stock, pipe):
            each.unload_lora_weights(reset_to_overwritten_params=True)
        plain = (paint(diffusers.FluxPipeline.from_pipe(each)) for each in (pipe, stock))
        assert_agrees(*plain, FP8_BOUND)


@needs_fp8
def test_undo_gives_a_widened_layer_its_original_weight(device):
    stock, pipe = (tiny_flux(0, diffusers.FluxControlPipeline).to(device) for _ in range(2))
    lora = lora_for(tiny_flux(in_channels=32).transformer, 1, ("x_embedder",))
    with optpipe.optimize(pipe, {"rules": [{"quantize": {"exclude_sensitive": False}}]}):
        for each in (stock, pipe):
            each.load_lora_weights(dict(lora))
    assert torch.equal(paint_from_control(pipe), paint_from_control(stock))
    for each in (stock, pipe):
        each.unload_lora_weights(reset_to_overwritten_params=True)
    states = pipe.transformer.state_dict(), stock.transformer.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("build", [tiny_flux, tiny_sd3, tiny_pixart])
def test_a_checkpoint_saved_after_optimizing_loads_in_stock_diffusers(device, build, tmp_path):
    pipe = build().to(device)
    stock_class, expected = type(pipe), paint(pipe)
    optpipe.optimize(pipe, "auto")
    paint(pipe)
    pipe.save_pretrained(tmp_path)
    absent = {name: None for name, part in pipe.components.items() if part is None}
    loaded = stock_class.from_pretrained(tmp_path, **absent).to(device)
    assert_agrees(paint(loaded), expected, 1e-6)


def test_a_scale_leaves_no_trace_for_the_watch_to_find(device):
    pipe = tiny_sd3().to(device)
    pipe.load_lora_weights(lora_for(pipe.transformer, 1), adapter_name="a")
    pipe.set_adapters("a", 0.8)  # 0.8 * 0.7 / 0.7 is not 0.8.
    applied = optpipe.optimize(pipe, "auto")
    for options in (None, {"scale": 0.7}) * 2:
        paint(pipe, steps=2, joint_attention_kwargs=options)
    assert applied.stats.captures == 3


def test_a_convolutional_lora_can_be_saved_after_optimizing(tmp_path):
    pipe = tiny_sd()
    pipe.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["conv1"]))
    optpipe.optimize(pipe, "auto")
    pipe.unet.save_lora_adapter(tmp_path)
    assert list(tmp_path.glob("*.safetensors"))
