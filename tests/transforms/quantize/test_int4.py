"""The quantize rule's int4 format: its encoding, and models that use it."""

import copy

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import T5Config, T5EncoderModel

import optpipe
from optpipe.kernels.quant.int4_linear import int4_linear
from optpipe.transforms.quantize.int4 import Int4Linear
from tests.runtime.test_live_changes import add_adapter
from tests.support import llamas
from tests.support.calls import (
    assert_agrees,
    count_calls,
    denoise,
    distance,
    generate,
    structure_of,
)
from tests.support.kernels import quick
from tests.support.models import randomize, tiny_pipeline
from tests.transforms.quantize.test_int8 import logits
from tests.transforms.quantize.test_quantize import bytes_held

INT4_BOUND = 0.3
"""On the tiny models. A matmul by int4 weights is about 0.085 from the exact one."""


def int4(extends="stock", *more, **options):
    return {"extends": extends, "rules": [{"quantize": {"format": "int4", **options}}, *more]}


def tiny(family="Llama", seed=0, **config):
    return llamas.tiny(family, seed, **{"intermediate_size": 128} | config)


def dit():
    return tiny_pipeline(num_attention_heads=4, attention_head_dim=16)


def round_trip(weight):
    return Int4Linear.decode(*Int4Linear.encode(weight))


def plainly_rounded(weight):
    groups = weight.double().unflatten(1, (-1, 64))
    least, greatest = groups.aminmax(dim=-1, keepdim=True)
    step = (greatest - least) / 15
    return (((groups - least) / step).round() * step + least).flatten(1)


def with_rounded_weights(stock, paths):
    """The oracle: the stock model, with these layers' weights as int4 stores them."""
    for path in paths:
        layer = stock.get_submodule(path.partition(".")[2])
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.t()
        weight.copy_(round_trip(weight))
    return stock


@quick
@given(st.integers(30, 99), st.integers(1, 4), st.sampled_from([1e-20, 1, 1e30]), st.booleans())
def test_it_is_nearer_than_plain_rounding(device, rows, groups, size, long_tails):
    weight = torch.randn(rows, 64 * groups, generator=torch.manual_seed(rows)).to(device)
    weight = weight * weight.abs().sqrt() if long_tails else weight
    ours = round_trip(weight * size) / size
    assert distance(ours, weight) < 0.97 * distance(plainly_rounded(weight), weight)


def test_inputs_with_unusually_small_weights_keep_them_precise(device):
    weight = torch.randn(256, 256, generator=torch.manual_seed(0)).to(device)
    weight[:, 5::64] /= 20
    errors = [(f(weight) - weight)[:, 5::64].norm() for f in (round_trip, plainly_rounded)]
    assert errors[0] < errors[1] / 5


def test_zeros_and_constants_are_exact(device):
    weight = torch.randn(4, 128, generator=torch.manual_seed(0)).to(device)
    weight[0], weight[1, :64], weight[2, 64:] = 0, 0, -3
    ours = round_trip(weight)
    assert not ours[0].any() and not ours[1, :64].any() and (ours[2, 64:] == -3).all()
    assert distance(ours, weight) < 0.1 and not round_trip(0 * weight).any()


@pytest.mark.parametrize(("family", "count"), [("Llama", 14), ("GPT2", 8)])
def test_a_language_model_is_stock_with_rounded_weights(device, family, count):
    model, other = tiny(family).to(device), tiny(family, 1).to(device)
    unquantized, state = logits(model), copy.deepcopy(model.state_dict())
    with optpipe.optimize(model, int4(), strict=True) as applied:
        sites = applied.report["quantize"].sites
        assert len(sites) == count
        assert_agrees(logits(model), logits(with_rounded_weights(tiny(family).to(device), sites)))
        assert 0.01 < distance(logits(model), unquantized) < INT4_BOUND
        model.load_state_dict(other.state_dict())
        assert_agrees(logits(model), logits(with_rounded_weights(other, sites)))
        model.load_state_dict(state)
    assert torch.equal(logits(model), unquantized)


def test_a_llama_block_is_four_matmuls_in_triton(triton_device, monkeypatch):
    stock, fast = (tiny(num_hidden_layers=1).to(triton_device, torch.float16) for _ in range(2))
    applied = optpipe.optimize(fast, "llm_int4", strict=True, keep_originals=False)
    with_rounded_weights(stock, applied.report["quantize"].sites)
    matmuls = count_calls(monkeypatch, int4_linear, "launcher")
    assert_agrees(logits(fast), logits(stock), 0.005)
    assert [len(call[1]) for call in matmuls] == [128, 64, 256, 64]


def test_a_weight_takes_four_and_a_half_bits_and_other_widths_are_left(device):
    model = tiny(intermediate_size=75).to(device)
    before = bytes_held(model)
    entry = optpipe.optimize(model, int4(), keep_originals=False).report["quantize"]
    assert "2 not a multiple of 64 in input width" in entry.note
    weights = 2 * 64 * (192 + 2 * 75)
    assert bytes_held(model) == before - weights * (32 - 4.5) / 8
    shapes = [
        {k: v.shape for k, v in m.state_dict().items()} for m in (model, tiny(intermediate_size=75))
    ]
    assert shapes[0] == shapes[1]


def test_casts_leave_the_buffers_and_layers_stay_joined(device):
    model = tiny()
    optpipe.optimize(model, int4("stock", "concat_qkv"))
    expected, attention = logits(model), model.model.layers[0].self_attn
    before = copy.deepcopy(attention.k_proj.weight_buffers())
    actual = logits(model.to(device, torch.float16))
    assert actual.dtype == torch.float16 and distance(actual.cpu(), expected) < 0.01
    for name, buffer in attention.k_proj.weight_buffers().items():
        assert buffer.dtype == before[name].dtype and torch.equal(buffer.cpu(), before[name])
        assert buffer.storage_offset() > 0


def test_a_pipeline_takes_a_lora_and_is_undone(device):
    stock, pipe = (dit().to(device) for _ in range(2))
    expected, structure = generate(pipe), structure_of(pipe)
    with optpipe.optimize(pipe, int4("dit_fast"), strict=True) as applied:
        with_rounded_weights(stock.transformer, applied.report["quantize"].sites)
        assert_agrees(generate(pipe), generate(stock))
        assert 1e-3 < distance(generate(pipe), expected) < INT4_BOUND
    assert torch.equal(generate(pipe), expected) and structure_of(pipe) == structure

    applied = optpipe.optimize(pipe, int4("dit_fast"), keep_originals=False)
    plain, adapt = denoise(pipe.transformer), add_adapter("first", ["to_v", "net.0.proj", "net.2"])
    adapt(stock), adapt(pipe)
    adapter = peft.get_peft_model_state_dict(stock.transformer, adapter_name="first")
    peft.set_peft_model_state_dict(pipe.transformer, adapter, "first")
    assert distance(plain, denoise(stock.transformer)) > 0.03
    assert_agrees(denoise(pipe.transformer), denoise(stock.transformer))
    assert applied.stats.fallbacks == 0


def test_it_is_traced_as_one_operator_for_any_length(device):
    model = randomize(nn.Sequential(nn.Linear(64, 5))).to(device)
    x = torch.randn(9, 64, generator=torch.manual_seed(0)).to(device)
    oracle = with_rounded_weights(copy.deepcopy(model), ["model.0"])
    optpipe.optimize(model, int4(exclude_sensitive=False))
    with torch.no_grad():
        lengths = [{0: torch.export.Dim("rows")}]
        exported = torch.export.export(model, (x[:4],), dynamic_shapes=lengths, strict=True)
        assert "optpipe.int4_linear" in str(exported.graph)
        assert_agrees(exported.module()(x), oracle(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_t5_which_casts_activations_to_its_weights_type(device, dtype):
    config = T5Config(vocab_size=99, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4)
    model, stock = (randomize(T5EncoderModel(config)).to(device, dtype) for _ in range(2))
    sites = optpipe.optimize(model, int4()).report["quantize"].sites
    with_rounded_weights(stock, sites)
    with torch.no_grad():
        ours, theirs = (m(torch.arange(7, device=device)[None])[0] for m in (model, stock))
    assert len(sites) == 6 and ours.dtype == dtype
    assert distance(ours, theirs) < (1e-5 if dtype == torch.float32 else 0.03)
