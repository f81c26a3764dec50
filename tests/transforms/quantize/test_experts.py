"""Quantized experts. The oracle is the stock model, given the dequantized weights."""

import copy
import pickle

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import optpipe
from optpipe.errors import InputError
from optpipe.kernels.experts import gemv
from optpipe.runs.identity import weights_fingerprint
from optpipe.transforms.quantize.experts import QuantizedStack
from optpipe.transforms.quantize.layers import QuantizedLayer
from tests.loading.test_quantizing import assert_as_if_whole, rules
from tests.support import fake_graphs
from tests.support.llamas import assert_same_text, generate, prompts
from tests.support.loading import load
from tests.support.mixtures import mixture

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DOWN = "model.layers.0.mlp.experts.down_proj"


def stacks(model):
    return [path for path, layer in model.named_modules() if isinstance(layer, QuantizedStack)]


def with_dequantized_weights(stock, model):
    weights = {
        path if isinstance(layer, QuantizedStack) else f"{path}.weight": layer.weight
        for path, layer in model.named_modules()
        if isinstance(layer, QuantizedLayer)
    }
    assert not stock.load_state_dict(weights, strict=False).unexpected_keys
    return stock


@torch.no_grad()
def logits(model):
    return model(**prompts((5,), model.device)).logits


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral", "GptOss"])
@pytest.mark.parametrize(("format", "error"), [("int8", 0.01), ("int4", 0.12)])
def test_the_text_is_stocks_on_those_weights_and_undo_is_exact(family, format, error):
    model = mixture(family).to(DEVICE)
    stock, before = copy.deepcopy(model), logits(model)
    names = [(name, id(weight)) for name, weight in model.named_parameters()]
    applied = optpipe.optimize(model, rules(format=format))
    original = stock.get_parameter(DOWN)
    assert 0 < (model.get_submodule(DOWN).weight - original).norm() / original.norm() < error
    assert len(stacks(model)) == 2
    expected = generate(with_dequantized_weights(stock, model), (5, 2))
    assert_same_text(generate(model, (5, 2)), expected)
    applied.undo()
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert [(name, id(weight)) for name, weight in model.named_parameters()] == names
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_steps_are_one_graph(triton_device, monkeypatch, format):
    if triton_device == "cpu":
        fake_graphs.see_kernels(monkeypatch)
        monkeypatch.setattr(gemv, "TILINGS", dict.fromkeys(gemv.TILINGS, gemv.Tiling(64, 1)))
    model, stock = (mixture().to(triton_device) for _ in range(2))
    only_experts = {"quantize": {"format": format, "exclude": ["self_attn"]}}
    applied = optpipe.optimize(model, {"extends": "llm_fast", "rules": [only_experts]}, strict=True)
    expected = generate(with_dequantized_weights(stock, model), (3,), 3)
    assert_same_text(generate(model, (3,), 3), expected)
    assert applied.stats.captures == 1 and len(stacks(model)) == 2


def test_one_stack_can_be_excluded():
    model, stock = (mixture().to(DEVICE) for _ in range(2))
    optpipe.optimize(model, rules(format="int8", exclude=["down_proj"]))
    assert stacks(model) == [DOWN.replace("down", "gate_up")]
    expected = logits(with_dequantized_weights(stock, model))
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


def test_what_is_left_is_reported():
    def note(model, format):
        return optpipe.optimize(model, rules(format=format)).report["quantize"].note

    mlp = (jamba := mixture("Jamba")).model.layers[0].feed_forward
    kind = type(mlp.router)  # A linear layer only in older releases of transformers.
    assert ("1 in routers" in note(jamba, "int8")) == (kind is torch.nn.Linear)
    assert type(mlp.router) is kind
    assert "2 stacks of experts, which take int8 or int4" in note(mixture(), "fp8")
    assert "1 not a multiple of 64" in note(mixture(moe_intermediate_size=32), "int4")


def test_state_dict_is_stocks_and_loads_and_takes_writes(tmp_path):
    model, other = mixture().to(DEVICE), mixture(seed=1).to(DEVICE)
    before = copy.deepcopy(model.state_dict())
    applied = optpipe.optimize(model, rules(format="int8"))
    assert list(model.state_dict()) == list(before)
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, before, rtol=0, atol=0, check_device=False)

    assert model.load_state_dict({}, strict=False).missing_keys == list(before)
    model.load_state_dict(other.state_dict())
    model.state_dict()[DOWN][1:].neg_()
    other.state_dict()[DOWN][1:].neg_()
    expected = logits(other)
    with optpipe.optimize(other, rules(format="int8")):
        assert torch.equal(logits(model), logits(other))
    applied.undo()
    assert torch.equal(logits(model), expected)


def test_copies_pickles_and_casts():
    model = mixture().to(DEVICE)
    before = logits(model)
    applied = optpipe.optimize(model, "llm_int8")
    after, twin = logits(model), copy.deepcopy(model)
    pickled = pickle.dumps(model)
    assert b"optpipe." not in pickled and torch.equal(logits(pickle.loads(pickled)), before)
    torch.testing.assert_close(logits(model.half()).float(), after, atol=0.05, rtol=0)
    applied.undo()
    assert model.get_parameter(DOWN).dtype == torch.float16
    torch.testing.assert_close(logits(twin), after, atol=1e-4, rtol=0)


def test_training_and_a_lora_on_them_are_refused():
    model, tokens = mixture().to(DEVICE), prompts((3,), DEVICE)["input_ids"]
    optpipe.optimize(model, rules(format="int8", exclude=["self_attn"]))
    with pytest.raises(InputError, match="no gradient"):
        model(tokens, labels=tokens).loss.backward()
    lora = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(InputError, match="take no LoRA"):
        peft.inject_adapter_in_model(lora, copy.deepcopy(model))
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), model)
    assert logits(model).isfinite().all()


def test_without_originals_no_16_bit_stack_is_left():
    model, kept = (mixture().to(DEVICE) for _ in range(2))
    weight = model.get_parameter(DOWN)
    optpipe.optimize(model, "llm_int4", keep_originals=False)
    optpipe.optimize(kept, "llm_int4")
    assert weight.untyped_storage().nbytes() == 0
    assert torch.equal(logits(model), logits(kept))
    with pytest.raises(InputError, match="keep_originals=False"):
        model.state_dict()[DOWN].sum()


@pytest.mark.parametrize(("family", "format"), [("Qwen3Moe", "int4"), ("GptOss", "int8")])
def test_quantizing_while_loading_and_an_export(tmp_path, family, format):
    mixture(family).save_pretrained(tmp_path / "stock")
    model = assert_as_if_whole(tmp_path / "stock", rules(format=format), device=DEVICE)
    optpipe.export(model, tmp_path / "export")
    loaded = load(tmp_path / "export", device=DEVICE)
    assert stacks(loaded) == stacks(model) != []
    assert weights_fingerprint(loaded) == weights_fingerprint(model)
    assert torch.equal(logits(loaded), logits(model))


@torch.no_grad()
def test_the_compiler_traces_them_whole():
    model = mixture().to(DEVICE)
    optpipe.optimize(model, rules(format="int8"))
    block, x = model.model.layers[0].mlp, torch.randn(1, 3, 64, device=DEVICE)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), block(x))
