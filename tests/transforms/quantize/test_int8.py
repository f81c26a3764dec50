"""The quantize rule's int8 format, on language models and on diffusion models."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import optpipe
from optpipe.errors import InputError
from optpipe.kernels.quant.int8_linear import int8_linear
from optpipe.transforms.quantize import fp8
from tests.runtime.test_live_changes import add_adapter, on_adapters
from tests.support.calls import (
    assert_agrees,
    count_calls,
    denoise,
    distance,
    generate,
    structure_of,
)
from tests.support.models import randomize, tiny_large_dit, tiny_pipeline, tiny_transformer
from tests.transforms.quantize.test_quantize import bytes_held

INT8_BOUND = 0.03
"""On the tiny models. A matmul by int8 weights is about 0.006 from the exact one."""


def int8(extends="stock", *more, **options):
    return {"extends": extends, "rules": [{"quantize": {"format": "int8", **options}}, *more]}


def llama(seed=0, **config):
    sizes = {"hidden_size": 48, "intermediate_size": 75, "num_attention_heads": 4, "vocab_size": 99}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_key_value_heads=2, **config)
    return randomize(LlamaForCausalLM(config), seed)


def gpt2(seed=0):
    config = GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=99, n_positions=16)
    return randomize(GPT2LMHeadModel(config), seed)


def logits(model):
    with torch.no_grad():
        return model(torch.arange(14, device=model.device).view(2, 7)).logits


def with_rounded_weights(stock, paths):
    """The oracle: the stock model, with these layers' weights on each output's grid."""
    for path in paths:
        layer = stock.get_submodule(path.partition(".")[2])
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.t()
        step = weight.abs().amax(1, keepdim=True) / 127
        weight.copy_((weight / step).round() * step)
    return stock


@pytest.mark.parametrize(("build", "count"), [(llama, 14), (gpt2, 8)])
def test_a_language_model_is_stock_with_rounded_weights(device, build, count):
    model = build().to(device)
    unquantized, names = logits(model), list(model.state_dict())
    with optpipe.optimize(model, int8(), strict=True) as applied:
        entry = applied.report["quantize"]
        assert len(entry.sites) == count and "1 outside the repeated blocks" in entry.note
        oracle = with_rounded_weights(build().to(device), entry.sites)
        assert_agrees(logits(model), logits(oracle))
        assert 1e-3 < distance(logits(model), unquantized) < INT8_BOUND
        prompt = torch.tensor([[5, 6, 7]], device=device)
        texts = (m.generate(prompt, max_new_tokens=4, do_sample=False) for m in (model, oracle))
        assert torch.equal(*texts)
    assert torch.equal(logits(model), unquantized) and list(model.state_dict()) == names


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_can_be_quantized_unless_it_is_tied(device, tied):
    model, stock = (llama(tie_word_embeddings=tied).to(device) for _ in range(2))
    entry = optpipe.optimize(model, int8(exclude_sensitive=False)).report["quantize"]
    assert ("1 tied" in entry.note) == ("model.lm_head" not in entry.sites) == tied
    assert_agrees(logits(model), logits(with_rounded_weights(stock, entry.sites)))


@pytest.mark.parametrize("build", [llama, gpt2])
def test_saving_and_loading(device, tmp_path, build):
    model, other = build().to(device), build(1).to(device)
    optpipe.optimize(model, int8())
    model.save_pretrained(tmp_path)
    saved = type(model).from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, build().state_dict(), rtol=0, atol=0)

    model.load_state_dict(other.state_dict())
    shapes = {name: tensor.shape for name, tensor in other.state_dict().items()}
    optpipe.optimize(other, int8(), keep_originals=False)
    assert torch.equal(logits(model), logits(other))
    assert torch.equal(logits(copy.deepcopy(model)), logits(other))
    assert {name: tensor.shape for name, tensor in other.state_dict().items()} == shapes


def test_a_transposed_weight_reads_as_stock_and_fp8_leaves_it():
    model = gpt2()
    with optpipe.optimize(model, int8()):
        weights = (m.transformer.h[0].mlp.c_fc.weight for m in (model, gpt2()))
        assert distance(*weights) < 0.01
    note = optpipe.optimize(model, {"rules": ["quantize"]}).report["quantize"].note
    assert "8 of another kind" in note


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_odd_widths_zero_rows_and_what_is_left(device):
    sizes = [(17, 33), (33, 1), (1, 5), (5, 5), (5, 5), (5, 0)]
    model = nn.Sequential(*(nn.Linear(*size) for size in sizes)).to(device)
    randomize(model[:5])
    model[4].weight, model[0].weight.data[2] = model[3].weight, 0
    x = torch.randn(3, 17, generator=torch.manual_seed(0)).to(device)
    expected = model[:5](x).detach()
    entry = optpipe.optimize(model, int8(exclude_sensitive=False)).report["quantize"]
    assert len(entry.sites) == 3 and "2 tied, 1 empty" in entry.note
    assert_agrees(model[:5](x), expected, INT8_BOUND)
    assert (model[0](x)[:, 2] == model[0].bias[2]).all()


def test_it_needs_no_fp8(monkeypatch):
    monkeypatch.setattr(fp8, "why_no_fp8", lambda _: "no fp8 here")
    assert optpipe.optimize(llama(), int8()).report["quantize"].status == "applied"


def test_a_weight_takes_one_byte(device):
    model = llama().to(device)
    before, weight = bytes_held(model), model.model.layers[0].mlp.up_proj.weight
    optpipe.optimize(model, int8(), keep_originals=False)
    logits(model)
    weights, channels = 2 * 48 * (144 + 3 * 75), 2 * (144 + 2 * 75 + 48)
    assert bytes_held(model) == before - 3 * weights + 4 * channels
    assert weight.numel() == 0


def test_autocast_and_results_changed_in_place_work_and_gradients_are_refused(device):
    model = randomize(nn.Sequential(nn.Linear(32, 16), nn.ReLU(inplace=True))).to(device)
    x = torch.ones(2, 3, 32, device=device)
    expected = model(x).detach()
    optpipe.optimize(model, int8(exclude_sensitive=False))
    with torch.autocast(device, torch.bfloat16):
        assert_agrees(model(x), expected.bfloat16(), INT8_BOUND)
    with pytest.raises(InputError, match="no gradient"):
        model(x).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("build", "profile"), [(tiny_pipeline, "dit_fast"), (tiny_large_dit, "large_dit_fast")]
)
def test_a_pipeline_generates_and_is_undone(device, build, profile, dtype):
    pipe = build().to(device, dtype)
    expected, structure = generate(pipe), structure_of(pipe)
    with optpipe.optimize(pipe, int8(profile), strict=True) as applied:
        entry = applied.report["quantize"]
        if dtype == torch.float32:
            oracle = build().to(device)
            with_rounded_weights(oracle.transformer, entry.sites)
            assert_agrees(generate(pipe), generate(oracle))
        assert 1e-3 < distance(generate(pipe), expected) < INT8_BOUND
        assert "whole loop" in applied.report["cuda_graph"].note
    assert torch.equal(generate(pipe), expected) and structure_of(pipe) == structure


@pytest.mark.parametrize(("build", "up"), [(tiny_pipeline, 192), (tiny_large_dit, 160)])
def test_a_block_is_four_matmuls_in_triton(triton_device, monkeypatch, build, up):
    model = build(num_layers=1).transformer.to(triton_device, torch.float16)
    expected = denoise(model)
    optpipe.optimize(model, int8("stock", "concat_qkv", "fuse_kernels"), strict=True)
    matmuls = count_calls(monkeypatch, int8_linear, "launcher")
    assert_agrees(denoise(model), expected, INT8_BOUND)
    assert [len(call[1]) for call in matmuls] == [144, 48, up, 48]


def test_a_lora_runs_unfused_and_fusing_is_refused(device):
    stock, pipe = (tiny_pipeline().to(device) for _ in range(2))
    applied = optpipe.optimize(pipe, int8("dit_fast"), keep_originals=False)
    with_rounded_weights(stock.transformer, applied.report["quantize"].sites)
    plain, adapt = denoise(pipe.transformer), add_adapter("first", ["to_v", "net.0.proj", "net.2"])
    adapt(stock), adapt(pipe)
    adapter = peft.get_peft_model_state_dict(stock.transformer, adapter_name="first")
    peft.set_peft_model_state_dict(pipe.transformer, adapter, "first")
    assert distance(plain, denoise(stock.transformer)) > INT8_BOUND
    assert_agrees(denoise(pipe.transformer), denoise(stock.transformer))
    with pytest.raises(InputError, match="cannot be fused"):
        on_adapters("merge")(pipe)
    assert applied.stats.fallbacks == 0


def test_it_is_traced_as_one_operator_for_any_length(device):
    model = randomize(nn.Sequential(nn.Linear(17, 5))).to(device)
    x = torch.randn(9, 17, generator=torch.manual_seed(0)).to(device)
    oracle = with_rounded_weights(copy.deepcopy(model), ["model.0"])
    optpipe.optimize(model, int8(exclude_sensitive=False))
    with torch.no_grad():
        lengths = [{0: torch.export.Dim("rows")}]
        exported = torch.export.export(model, (x[:4],), dynamic_shapes=lengths, strict=True)
        assert "optpipe.int8_linear" in str(exported.graph)
        assert_agrees(exported.module()(x), oracle(x))


@pytest.mark.gpu
def test_it_compiles(device, tmp_path):
    model, stock = (tiny_transformer(seed, num_layers=1).to(device) for seed in (0, 1))
    profile = int8("dit_fast", {"compile": {"dump_graph": str(tmp_path)}})
    applied = optpipe.optimize(model, profile, strict=True, keep_originals=False)
    denoise(model)
    graph = next(tmp_path.glob("*.graph.txt")).read_text()
    assert graph.count("= torch.ops.optpipe.int8_linear") == 4
    model.load_state_dict(stock.state_dict())
    with_rounded_weights(stock, applied.report["quantize"].sites)
    assert_agrees(denoise(model), denoise(stock))
    assert applied.stats.captures == 1
