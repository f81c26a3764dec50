"""The fused blocks of language models, against transformers' own."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForSequenceClassification

import optpipe
from optpipe.families.decoder.fused import DecoderBlocks
from optpipe.kernels import FUSED, dispatch
from optpipe.kernels.experts import gemv
from optpipe.transforms.cuda_graphs import cuda
from tests.support import fake_graphs
from tests.support.calls import assert_agrees, count_calls, distance
from tests.support.llamas import SIZES, assert_same_text, generate, prompts, tiny
from tests.support.mixtures import mixture
from tests.support.models import randomize

ON_BLOCKS = {"rules": [{"concat_qkv": {"optional": True}}, "fuse_kernels", "preallocate_cache"]}
ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama": {},
    "ungrouped": {"num_key_value_heads": 4},
    "wide heads": {"head_dim": 24, "num_key_value_heads": 1},
    "odd heads": {"head_dim": 6},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
    "eager": {"attn_implementation": "eager"},
    "llama3 rope": {"rope_parameters": ROPE | LLAMA3},
    "yarn": {"rope_parameters": ROPE | {"rope_type": "yarn"}},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    "mistral": {"family": "Mistral", "sliding_window": 11},
    "qwen2": {"family": "Qwen2"},
    "gelu": {"hidden_act": "gelu"},
    "an unknown activation": {"hidden_act": "mish"},
}
HEADS = {"head_dim": 16}
GEMMA = HEADS | {"query_pre_attn_scalar": 9, "final_logit_softcapping": 2.0}
CAPPED = {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}
MULTIPLIERS = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}
TYPES = {
    "Qwen3": partial(tiny, "Qwen3", **HEADS),
    "Qwen3-MoE": partial(mixture, "Qwen3Moe"),
    "Mixtral": partial(mixture, "Mixtral"),
    "gpt-oss": partial(mixture, "GptOss"),
    "Gemma 2": partial(tiny, "Gemma2", **GEMMA | CAPPED),
    "Gemma 3": partial(
        tiny, "Gemma3Text", **GEMMA, layer_types=["sliding_attention", "full_attention"]
    ),
    "Phi-3": partial(tiny, "Phi3", partial_rotary_factor=0.5),
    "SmolLM3": partial(tiny, "SmolLM3", no_rope_layer_interval=2, bos_token_id=1),
    "Granite": partial(tiny, "Granite", **MULTIPLIERS, attention_multiplier=0.4),
    "OLMo 2": partial(tiny, "Olmo2"),
    "GLM-4": partial(tiny, "Glm4", **HEADS),
    "StarCoder2": partial(tiny, "Starcoder2", bos_token_id=1),
}
MODELS = {name: partial(tiny, **settings) for name, settings in VARIANTS.items()} | TYPES


@torch.no_grad()
def logits(model, lengths=(7, 3), **options):
    batch = prompts(lengths, model.device)
    return model(**batch, **options).logits[batch["attention_mask"].bool()]


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_generated_text_equal_stock(device, monkeypatch, name):
    model = MODELS[name]().to(device)
    expected, text = logits(model), generate(model, (7, 3, 1))
    calls = count_calls(monkeypatch, DecoderBlocks, "logits")
    applied = optpipe.optimize(model, ON_BLOCKS, strict=True)
    assert applied.report.tiers == {"model": "fused"}
    assert_agrees(logits(model), expected)
    assert_same_text(generate(model, (7, 3, 1)), text)
    assert len(calls) == 3


def test_the_contract(tmp_path):
    model, bystander = tiny(), tiny()
    expected, weights, stock = generate(model), copy.deepcopy(model.state_dict()), type(model)
    names = [sorted(vars(module)) for module in model.modules()]
    applied = optpipe.optimize(model, ON_BLOCKS, strict=True)
    assert optpipe.optimize(model, ON_BLOCKS, strict=True) is applied
    assert_same_text(generate(model), expected)
    model.save_pretrained(tmp_path)
    saved, twin = AutoModelForCausalLM.from_pretrained(tmp_path), copy.deepcopy(model)
    applied.undo()
    assert [sorted(vars(module)) for module in model.modules()] == names
    for other in (model, bystander, saved, twin):
        assert type(other) is stock
        torch.testing.assert_close(other.state_dict(), weights, rtol=0, atol=0)
        torch.testing.assert_close(generate(other).logits, expected.logits, rtol=0, atol=0)


@torch.no_grad()
def test_the_forward_pass_keeps_its_arguments(device):
    model = tiny().to(device)
    tokens = prompts([9], device)["input_ids"]
    packed = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=device)
    everything = torch.zeros(1, 1, 9, 9, device=device)

    def outputs():
        start = model(tokens[:, :4])
        return [
            model(tokens, labels=tokens).loss,
            model(tokens, return_dict=False)[0],
            model.model(tokens, return_dict=False)[0],
            model(inputs_embeds=model.model.embed_tokens(tokens), logits_to_keep=2).logits,
            model(tokens, position_ids=packed, use_cache=False).logits,
            model(tokens, attention_mask=everything).logits,
            model(tokens[:, 4:8], past_key_values=start.past_key_values).logits,
            model(tokens[:, 8:], past_key_values=start.past_key_values).logits,
        ]

    expected = outputs()
    optpipe.optimize(model, "llm_fast", strict=True)
    for actual, stock in zip(outputs(), expected, strict=True):
        assert_agrees(actual, stock)
    with pytest.raises(ValueError, match="exactly one of input_ids"):
        model()


@torch.no_grad()
def test_hidden_states_come_from_the_stock_pass_and_leave_no_trace():
    model, batch = tiny(), prompts([4])
    expected = tiny()(**batch, output_hidden_states=True).hidden_states
    applied = optpipe.optimize(model, "llm_fast")
    torch.testing.assert_close(model(**batch, output_hidden_states=True).hidden_states, expected)
    generate(model)
    assert applied.stats.reasons == {"the call has output_hidden_states": 1}


def test_gradients_and_hooks_get_the_stock_pass():
    model, seen = tiny(), []
    applied = optpipe.optimize(model, "llm_fast")
    model(**prompts([4])).logits.sum().backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.any()
    model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(1))
    generate(model, new=3)
    assert len(seen) == 3
    assert applied.stats.fallbacks == 2


def test_another_head_on_the_same_blocks():
    model = randomize(LlamaForSequenceClassification(LlamaConfig(**SIZES)))
    with torch.no_grad():
        expected = model(**prompts([6, 2])).logits
        assert optpipe.optimize(model, {"rules": ["fuse_kernels"]}, strict=True).report[0].sites
        assert_agrees(model(**prompts([6, 2])).logits, expected)


def test_a_lora_and_new_weights_are_seen():
    def adapted(model):
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        return get_peft_model(model, config).eval()

    model = tiny()
    optpipe.optimize(model, "llm_fast", strict=True)
    plain = generate(model)
    model.load_state_dict(tiny(seed=1).state_dict())
    assert_same_text(generate(model), generate(tiny(seed=1)))
    assert_same_text(tuned := generate(adapted(model)), generate(adapted(tiny(seed=1))))
    assert distance(tuned.logits[0], plain.logits[0]) > 0.1


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Mixtral", "Gemma 3", "Phi-3"])
def test_a_lora_runs_inside_the_fused_blocks(device, monkeypatch, name):
    def adapted():
        torch.manual_seed(0)
        config = LoraConfig(target_modules=r".*self_attn\.\w+_proj", init_lora_weights=False)
        return get_peft_model(MODELS[name](), config).eval().to(device)

    model, calls = adapted(), count_calls(monkeypatch, DecoderBlocks, "logits")
    optpipe.optimize(model, ON_BLOCKS, strict=True)
    assert_same_text(generate(model), generate(adapted()))
    assert len(calls) == 3
    with model.disable_adapter():
        assert_same_text(generate(model), generate(MODELS[name]().to(device)))


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Mixtral", "Gemma 3", "Phi-3"])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantized_layers_run_inside_the_fused_blocks(device, monkeypatch, name, format):
    model, unfused = (MODELS[name]().to(device) for _ in range(2))
    quantize, calls = (
        {"quantize": {"format": format}},
        count_calls(monkeypatch, DecoderBlocks, "logits"),
    )
    optpipe.optimize(unfused, {"rules": [quantize]})
    optpipe.optimize(model, {"rules": [*ON_BLOCKS["rules"], quantize]}, strict=True)
    assert_same_text(generate(model, (5, 2)), generate(unfused, (5, 2)))
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama", torch.float16),
        *((name, torch.bfloat16) for name in ("llama", "Gemma 3", "OLMo 2")),
    ],
    ids=str,
)
def test_16_bits_are_as_near_to_float32_as_stock_is(triton_device, name, dtype):
    model = MODELS[name]().to(triton_device, dtype)
    exact, stock = logits(copy.deepcopy(model).float(), (9, 4)), logits(model, (9, 4))
    optpipe.optimize(model, ON_BLOCKS, strict=True)
    assert distance(logits(model, (9, 4)), exact) < 1.5 * distance(stock, exact)


def test_no_graph_holds_the_weights_of_a_model_that_has_moved(device, monkeypatch):
    if device == "cpu":  # The usual fake holds all that it reads.
        monkeypatch.setattr(cuda, "record", lambda function, *_: (lambda: None, function()))
        fake_graphs.attend_by_places(monkeypatch)
    model = tiny().to(device)
    applied = optpipe.optimize(model, "llm_fast")
    generate(model)
    joined = StorageWeakRef(model.model.layers[0].self_attn.q_proj.weight.untyped_storage())
    model.double()
    assert applied.stats.captures and joined.expired()


def launches_in_a_step(monkeypatch, model):
    """Our kernels, and PyTorch's operations but views, in the graph of a step."""
    counts = []

    def record(*arguments):
        replay, outputs = fake_graphs.record(*arguments)
        counts.append(len(replay.__self__.operations))
        return replay, outputs

    monkeypatch.setattr(cuda, "record", record)
    optpipe.optimize(model, "llm_fast", strict=True)
    generate(model, (2,), 2)
    return counts[-1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it reads the fake of a graph")
@pytest.mark.parametrize(
    ("name", "count"),
    [("llama", 8), ("Qwen3", 8), ("Gemma 2", 8), ("Phi-3", 8), ("Granite", 8), ("Qwen3-MoE", 9)],
)
def test_the_kernels_of_a_block(triton_device, monkeypatch, name, count):
    """Attention counts as one, though it launches two programs."""
    fake_graphs.attend_by_places(monkeypatch)
    fake_graphs.see_kernels(monkeypatch)
    monkeypatch.setattr(gemv, "FLOAT_TILING", gemv.Tiling(64, 1))
    one, two = (launches_in_a_step(monkeypatch, MODELS[name](num_hidden_layers=n)) for n in (1, 2))
    assert two - one == count


def test_a_kernel_that_is_wrong_on_first_use_is_not_used(triton_device, monkeypatch):
    launcher = FUSED.add_norm.launcher
    monkeypatch.setattr(FUSED.add_norm, "launcher", lambda *given: launcher(*given[:-1], 1.0))
    monkeypatch.setattr(dispatch, "_failures", {})
    model = tiny("Granite", num_hidden_layers=1, residual_multiplier=0.123).to(triton_device)
    expected, applied = logits(model, (2,)), optpipe.optimize(model, ON_BLOCKS)
    assert_agrees(logits(model, (2,)), expected)
    assert ["differs from PyTorch's" in reason for reason in applied.stats.reasons] == [True]
