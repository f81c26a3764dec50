"""Every causal type of transformers against stock, with text that outgrows a sliding window."""

import pytest
import torch
from transformers import DynamicCache

import optpipe
from optpipe.kernels import dispatch
from optpipe.kernels.attention import decode_attention
from tests.support import fake_graphs
from tests.support.causal_types import CHANGES, FUSED, TYPES, UNSHRINKABLE, shrunk
from tests.support.llamas import assert_same_text, generate, prompts, tiny

QUICK = {"gemma3_text", "gpt_oss", "opt", "qwen3_5_text", "falcon_h1", "deepseek_v3", "mamba"}
REQUESTS = ((2, 1, 1), 6), ((7, 2, 3), 6)
"""Left-padded prompts. The first crosses the window, and the second is past it."""

_TYPES_BY_REASON = {
    "the cache has a": "deepseek_v4 qwen4_exp_text",
    "after it caches them": "diffllama jetmoe",
    "a mask of its own": "doge",
    "reads its cache's": "hrm_text",
    "length in Python": "mllama",
    "use_cache is off": "minimax",
    "between steps": "recurrent_gemma",
    "of size 512": "gemma4_text gemma4_unified_text",
    "": "aria_text dbrx gemma3n_text",  # No graph: a step reads from the GPU, or copies to it.
}
FALLS_BACK = {name: why for why, names in _TYPES_BY_REASON.items() for name in names.split()}
ONLY_A_GPU_REFUSES = {"phimoe", "xmod"}
"""They copy a table from the host, or index by a mask, which a fake graph cannot notice."""
_SKIPPED = """
    bart bert-generation big_bird bigbird_pegasus blenderbot blenderbot-small bloom codegen cpmant
    falcon falcon_mamba gemma4 gemma4_unified git got_ocr2 gpt_neo gpt_neox_japanese gptj
    inkling_text mamba mamba2 marian mbart megatron-bert mpt mvp openai-gpt pegasus plbart
    prophetnet reformer rembert roformer rwkv trocr whisper xglm xlm xlnet xlstm
"""
_LATENT = """
    axk1 axk2 deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa hy_v4 kimi_linear
    longcat_flash minicpm3 youtu
"""
SKIPPED = {*_SKIPPED.split(), *_LATENT.split()}
SHRINKABLE = [name for name in TYPES if name not in UNSHRINKABLE]


@pytest.fixture
def graph_device(graph_device, monkeypatch):
    monkeypatch.setattr("optpipe.transforms.decode.cache.LEAST_ROOM", 2)  # So that caches move.
    return graph_device


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.sweep) for x in SHRINKABLE]
)
def test_a_type_equals_stock_and_falls_back_only_if_listed(graph_device, name):
    model = shrunk(name).to(graph_device)
    expected = [generate(model, *request) for request in REQUESTS]
    applied = optpipe.optimize(model, "llm_fast")
    for request, text in zip(REQUESTS, expected, strict=True):
        assert_same_text(generate(model, *request), text)
    assert (applied.report["preallocate_cache"].status == "skipped") == (name in SKIPPED)
    assert (applied.report.tiers["model"] == "fused") == (name in FUSED)
    if name in ONLY_A_GPU_REFUSES and graph_device == "cuda":
        assert ["GPU" in reason for reason in applied.stats.reasons] == [True]
    elif name in FALLS_BACK:
        assert [FALLS_BACK[name] in reason for reason in applied.stats.reasons] == [True]
    else:
        assert not applied.stats.reasons
        is_hybrid = name not in SKIPPED and any(
            hasattr(layer, "conv_states") for layer in expected[0].past_key_values.layers
        )
        # A step and a prefill, though a hybrid's prefill is no graph.
        assert applied.stats.captures == (0 if name in SKIPPED else 2 - is_hybrid)


def test_most_types_are_held_to_a_graph_with_no_fallback():
    assert len(set(SHRINKABLE) - SKIPPED - set(FALLS_BACK) - ONLY_A_GPU_REFUSES) >= 90


def test_keys_and_values_of_different_sizes_fall_back(graph_device, monkeypatch):
    monkeypatch.setitem(CHANGES, "mimo_v2_flash", {"v_head_dim": 8})
    model = shrunk("mimo_v2_flash").to(graph_device)
    expected, applied = generate(model), optpipe.optimize(model, "llm_fast")
    assert_same_text(generate(model), expected)
    assert ["different shapes" in reason for reason in applied.stats.reasons] == [True]


def tensors_in(cache):
    for layer in cache.layers:
        for name in ("conv_states", "recurrent_states"):
            yield from (x for x in getattr(layer, name, {}).values() if x is not None)
        if hasattr(layer, "keys"):
            yield from (layer.keys, layer.values)


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text"])
def test_a_text_that_stops_early_leaves_the_cache_that_stock_does(graph_device, name):
    stock, fast = (shrunk(name).to(graph_device) for _ in range(2))
    optpipe.optimize(fast, "llm_fast", strict=True)
    early = {"stopping_criteria": [lambda tokens, _: tokens.shape[1] > 9]}
    ours, theirs = (generate(x, (3, 3, 3), 50, **early).past_key_values for x in (fast, stock))
    assert ours.get_seq_length() == theirs.get_seq_length() == 9
    torch.testing.assert_close(list(tensors_in(ours)), list(tensors_in(theirs)), atol=1e-4, rtol=0)


def test_layers_may_attend_with_an_earlier_layers_keys(graph_device, monkeypatch):
    kinds = ["sliding_attention", "full_attention"] * 2
    sharing = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": kinds}
    monkeypatch.setitem(CHANGES, "gemma4_text", sharing | {"per_layer_config": {}})
    stock, fast = (shrunk("gemma4_text").to(graph_device) for _ in range(2))
    applied = optpipe.optimize(fast, "llm_fast", strict=True)
    for request in REQUESTS:
        assert_same_text(generate(fast, *request), generate(stock, *request))
    assert applied.stats.captures == 2


def test_a_hybrid_that_is_changed_midway_goes_on_from_its_state(graph_device):
    def changed_midway(model):
        def change(tokens, scores):
            if tokens.shape[1] == 6:
                model.model.layers[0].mlp.up_proj.weight.mul_(3)
            return scores

        return generate(model, (3, 2, 1), 7, logits_processor=[change])

    stock, fast = (shrunk("qwen3_5_text").to(graph_device) for _ in range(2))
    applied = optpipe.optimize(fast, "llm_fast")
    assert_same_text(changed_midway(fast), changed_midway(stock))
    assert list(applied.stats.reasons) == ["the model was changed between two tokens"]


def test_a_sliding_layer_stops_growing_and_a_full_one_does_not(graph_device):
    model, sizes = shrunk("gemma3_text").to(graph_device), []
    cache = DynamicCache(config=model.config)

    def measure(tokens, scores):
        sizes.append([layer.keys.untyped_storage().nbytes() for layer in cache.layers])
        return False

    optpipe.optimize(model, "llm_fast", strict=True)
    generate(model, (3,), 30, past_key_values=cache, stopping_criteria=[measure])
    sliding, full = zip(*sizes, strict=True)
    assert max(sliding) == max(sliding[:6])
    assert max(full) > 3 * max(full[:6])


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "qwen3_5_text"])
def test_a_cache_that_was_reset_gives_stocks_text(graph_device, name):
    def reused(model):
        cache = DynamicCache(config=model.config)
        generate(model, (1,), 2, past_key_values=cache)
        cache.reset()
        return generate(model, (2,), 6, past_key_values=cache)

    stock, fast = (shrunk(name).to(graph_device) for _ in range(2))
    optpipe.optimize(fast, "llm_fast")
    assert_same_text(reused(fast), reused(stock))


@pytest.mark.parametrize("cached", [4, 5])
def test_a_cache_may_hold_the_whole_prompt(graph_device, cached):
    def continued(model):
        cache = DynamicCache(config=model.config)
        with torch.no_grad():
            model(prompts((5,))["input_ids"][:, :cached].to(graph_device), past_key_values=cache)
        return generate(model, (5,), 6, past_key_values=cache)

    stock, fast = (shrunk("llama").to(graph_device) for _ in range(2))
    applied = optpipe.optimize(fast, "llm_fast", strict=cached < 5)
    assert_same_text(continued(fast), continued(stock))
    assert bool(applied.stats.fallbacks) == (cached == 5)


@pytest.mark.parametrize(
    ("name", "attention"),
    [("gemma2", "eager"), ("gemma2", "sdpa"), ("gpt_oss", "eager"), ("qwen3_5_text", "sdpa")],
)
def test_the_real_kernel_takes_windows_caps_sinks_and_hybrids(
    triton_device, monkeypatch, name, attention
):
    monkeypatch.setattr("optpipe.transforms.decode.cache.LEAST_ROOM", 2)
    if triton_device == "cpu":
        fake_graphs.see_kernels(monkeypatch)
    model = shrunk(name, attn_implementation=attention).to(triton_device)
    expected = generate(model, (3,), 4)
    applied = optpipe.optimize(model, {"rules": ["preallocate_cache", "cuda_graph"]}, strict=True)
    assert_same_text(generate(model, (3,), 4), expected)
    assert applied.stats.captures


def test_a_kernel_that_is_wrong_on_first_use_is_not_used(graph_device, monkeypatch):
    launch = decode_attention._launch
    monkeypatch.setattr(decode_attention, "_launch", lambda *given: launch(*given).flip(-1))
    monkeypatch.setattr(decode_attention, "_checked", set())
    monkeypatch.setattr(dispatch, "_failures", {})
    model = shrunk("gpt_oss").to(graph_device)
    expected, applied = generate(model), optpipe.optimize(model, {"rules": ["preallocate_cache"]})
    assert_same_text(generate(model), expected)
    assert ["differs from PyTorch's" in reason for reason in applied.stats.reasons] == [True]


def test_a_wrapper_may_pass_logits_to_keep_to_fused_blocks():
    model = tiny()
    expected = model(**prompts((5, 2))).logits
    optpipe.optimize(model, "llm_fast", strict=True)
    with torch.no_grad():
        hidden = model.model(**prompts((5, 2)), logits_to_keep=1).last_hidden_state
    torch.testing.assert_close(model.lm_head(hidden)[:, -1], expected[:, -1], atol=1e-4, rtol=0)
