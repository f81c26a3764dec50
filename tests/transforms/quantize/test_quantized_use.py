"""What users may do with a model once it is quantized."""

import copy

import peft
import pytest
import torch
from accelerate import cpu_offload
from diffusers import DiTPipeline
from diffusers.hooks import apply_group_offloading
from torch import nn

import optpipe
from optpipe.errors import InputError, RewriteError
from optpipe.rules.cuda_graph import CudaGraph
from optpipe.transforms.quantize.layers import QuantizedLinear
from tests.conftest import needs_fp8
from tests.runtime.test_live_changes import add_adapter, on_adapters, remove_adapters
from tests.support.calls import FP8_BOUND, assert_agrees, count_calls, denoise, distance, generate
from tests.support.models import randomize, tiny_pipeline, tiny_transformer
from tests.transforms.quantize.test_quantize import EVERY_LAYER, turbo

pytestmark = needs_fp8


def test_inference_mode_in_any_step(device):
    model = tiny_transformer().to(device)
    expected, state = denoise(model), tiny_transformer().state_dict()
    with torch.inference_mode():
        applied = optpipe.optimize(model, "dit_turbo")
        inside = denoise(model)
    model.to(device).load_state_dict(state)
    assert torch.equal(denoise(model), inside)
    with torch.inference_mode():
        applied.undo()
    assert torch.equal(denoise(model), expected)
    assert not any(parameter.is_inference() for parameter in model.parameters())


def test_torch_compile_traces_a_quantized_model(device):
    model = tiny_transformer(num_layers=1).to(device)
    optpipe.optimize(model, "dit_turbo")
    traced = torch.compile(model, backend="eager", fullgraph=True)
    assert_agrees(denoise(traced), denoise(model), FP8_BOUND)


def test_without_originals_undoing_replacing_and_saving_are_refused(device, tmp_path):
    pipe, kept = tiny_pipeline().to(device), tiny_pipeline().to(device)
    optpipe.optimize(kept, "dit_turbo")
    applied = optpipe.optimize(pipe, "dit_turbo", keep_originals=False)
    assert not applied.can_undo
    assert optpipe.optimize(pipe, "dit_turbo", keep_originals=False) is applied
    for action in (
        applied.undo,
        lambda: optpipe.optimize(pipe, "dit_fast"),
        lambda: pipe.save_pretrained(tmp_path),
        lambda: torch.save(pipe.transformer.state_dict(), tmp_path / "state.pt"),
        lambda: tiny_transformer().load_state_dict(pipe.transformer.state_dict()),
    ):
        with pytest.raises((InputError, RuntimeError), match="keep_originals=False"):
            action()
    with pytest.raises(ZeroDivisionError), applied:
        raise ZeroDivisionError
    assert torch.equal(generate(pipe), generate(kept))


def test_a_later_rule_that_fails_costs_no_weights(device, monkeypatch):
    pipe = tiny_pipeline().to(device)
    expected = generate(pipe)
    monkeypatch.setattr(CudaGraph, "rewrite", lambda *_: 1 / 0)
    for keep in (True, False):
        with pytest.raises(RewriteError, match="rolled back"):
            optpipe.optimize(pipe, "dit_turbo", keep_originals=keep)
        assert torch.equal(generate(pipe), expected)


def test_saving_writes_the_original_weights(device, tmp_path):
    pipe = tiny_pipeline().to(device)
    optpipe.optimize(pipe, "dit_turbo")
    pipe.save_pretrained(tmp_path)
    saved = DiTPipeline.from_pretrained(tmp_path).transformer.state_dict()
    torch.testing.assert_close(saved, tiny_transformer().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("keep", [True, False])
def test_loaded_weights_are_quantized(device, keep, assign):
    model, other = tiny_transformer().to(device), tiny_transformer(1).to(device)
    state, stock_output = copy.deepcopy(other.state_dict()), denoise(other)
    optpipe.optimize(other, "dit_turbo")
    applied = optpipe.optimize(model, "dit_turbo", keep_originals=keep)
    denoise(model)
    model.load_state_dict(state, assign=assign)
    assert torch.equal(denoise(model), denoise(other))
    assert applied.stats.captures == 1 + assign
    if keep:
        applied.undo()
        assert torch.equal(denoise(model), stock_output)


def test_loading_reports_missing_and_misshapen_weights():
    layer = nn.Linear(16, 16)
    optpipe.optimize(layer, EVERY_LAYER)
    assert layer.load_state_dict({"weight_q": layer.weight_q}, strict=False) == (
        ["weight", "bias"],
        ["weight_q"],
    )
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict(nn.Linear(32, 16).state_dict())


def test_a_cast_keeps_the_quantized_weights_and_undo_gives_the_cast_weights(device):
    model, stock = tiny_transformer(), tiny_transformer().to(device, torch.float16)
    applied = optpipe.optimize(model, "dit_turbo")  # On the CPU, wherever it then goes.
    layer = model.transformer_blocks[0].attn1.to_k
    weight_q, scales = layer.weight_q.float(), layer.scales.clone()
    model.to(device, torch.float16)
    assert_agrees(denoise(model), denoise(stock), FP8_BOUND)
    assert torch.equal(layer.weight_q.float().cpu(), weight_q) and torch.equal(
        layer.scales.cpu(), scales
    )
    assert layer.weight_q.element_size() == 1 and layer.weight_q.device.type == device
    applied.undo()
    assert torch.equal(denoise(model), denoise(stock))


def test_quantized_weights_that_moved_are_joined_again(device, monkeypatch):
    model = tiny_transformer(num_layers=1).to(device)
    optpipe.optimize(model, {"rules": ["concat_qkv", "quantize"]})
    expected = denoise(model)
    layer = model.transformer_blocks[0].attn1.to_k
    layer.weight_q, layer.scales = layer.weight_q.clone(), layer.scales.clone()
    matmuls = count_calls(monkeypatch, optpipe.kernels.quant.scaled_linear, "_dispatch")
    assert torch.equal(denoise(model), expected)
    assert len(matmuls) == 4


@pytest.mark.parametrize("keep", [True, False])
def test_a_lora_runs_unfused_and_fusing_is_refused(device, keep):
    stock, early, late = (tiny_pipeline().to(device) for _ in range(3))
    adapt = add_adapter("first", ["to_v", "to_out.0", "net.0.proj", "net.2"])
    adapt(stock), adapt(early)
    assert len(optpipe.optimize(early, turbo(exclude=[])).report["quantize"].sites) == 12
    applied = optpipe.optimize(late, turbo(exclude=[]), keep_originals=keep)
    plain, expected = denoise(late.transformer), denoise(stock.transformer)
    adapt(late)
    adapter = peft.get_peft_model_state_dict(stock.transformer, adapter_name="first")
    peft.set_peft_model_state_dict(late.transformer, adapter, "first")
    assert distance(plain, expected) > 2 * FP8_BOUND
    assert_agrees(denoise(late.transformer), expected, FP8_BOUND)

    for safe in (False, True):
        with pytest.raises(InputError, match="cannot be fused"):
            on_adapters("merge", safe_merge=safe)(late)
    assert torch.equal(denoise(late.transformer), denoise(early.transformer))
    remove_adapters(late)
    assert torch.equal(denoise(late.transformer), plain)
    assert applied.stats.fallbacks == 0


def test_a_fused_lora_keeps_its_layers_unquantized_so_that_it_can_be_unfused():
    pipe = tiny_pipeline()
    add_adapter("first", ["net.2"])(pipe)
    on_adapters("merge")(pipe)
    assert "2 under a fused LoRA" in optpipe.optimize(pipe, "dit_turbo").report["quantize"].note


def test_hooks_see_tensors_and_the_stock_pass_stays_quantized(device):
    pipe, seen = tiny_pipeline().to(device), []
    expected = generate(pipe)
    applied = optpipe.optimize(pipe, "dit_turbo")
    layer = pipe.transformer.transformer_blocks[0].ff.net[2]
    layer.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].dtype))
    assert 1e-3 < distance(generate(pipe), expected) < FP8_BOUND
    assert seen == [torch.float32] * 3
    assert any("has a hook" in reason for reason in applied.stats.reasons)


def test_autocast_works_and_gradients_are_refused(device):
    layer, x = randomize(nn.Linear(32, 16)).to(device), torch.ones(2, 32, device=device)
    expected = layer(x).detach()
    optpipe.optimize(layer, EVERY_LAYER)
    with torch.autocast(device, torch.bfloat16):
        assert_agrees(layer(x), expected.bfloat16(), FP8_BOUND)
    with pytest.raises(InputError, match="no gradient"):
        layer(x).sum().backward()


def test_a_deep_copy_is_quantized_and_independent(device):
    model = tiny_transformer().to(device)
    expected = denoise(model)
    with optpipe.optimize(model, "dit_turbo"):
        twin = copy.deepcopy(model)
    assert torch.equal(denoise(model), expected)
    assert 1e-3 < distance(denoise(twin), expected) < FP8_BOUND


@pytest.mark.parametrize("kind", ["sequential", "group"])
@pytest.mark.parametrize("offload_first", [False, True])
def test_offloading(device, kind, offload_first):
    model = tiny_transformer()
    expected = denoise(model)
    steps = [
        lambda: optpipe.optimize(model, {"rules": ["concat_qkv", "quantize"]}),
        lambda: (
            cpu_offload(model, torch.device(device))
            if kind == "sequential"
            else apply_group_offloading(model, torch.device(device), offload_type="leaf_level")
        ),
    ]
    for step in steps[::-1] if offload_first else steps:
        step()
    assert any(isinstance(module, QuantizedLinear) for module in model.modules()) != offload_first
    for _ in range(2):
        assert_agrees(denoise(model, device=device).cpu(), expected, FP8_BOUND)
