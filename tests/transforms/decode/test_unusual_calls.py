"""Uses of a language model that the fast path cannot serve, each beside a stock twin."""

import copy
from functools import wraps

import pytest
import torch
import transformers
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import optpipe
from tests.support.causal_types import shrunk
from tests.support.llamas import assert_same_text, generate, prompts


@pytest.fixture
def twins(graph_device):
    """The optimized one has its graphs already."""

    def build(name="llama"):
        fast, stock = (shrunk(name).to(graph_device) for _ in range(2))
        optpipe.optimize(fast, "auto")
        generate(fast)
        return fast, stock

    return build


def rewriting_a_token(model):
    def rewrite(tokens, scores):
        if tokens.shape[1] == 7:
            tokens[:, -1] = 42
        return False

    return generate(model, new=6, stopping_criteria=[rewrite])


def with_a_processor(act):
    def call(model):
        def process(tokens, scores):
            if tokens.shape[1] == 7:
                act(model, cache, tokens)
            return scores

        cache = DynamicCache(config=model.config)
        return generate(model, new=6, past_key_values=cache, logits_processor=[process])

    return call


def evict(model, cache, tokens):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, 3:], layer.values[:, :, 3:]


def look_ahead(model, cache, tokens):
    model(tokens[:, :1], past_key_values=cache)
    cache.crop(-1)


def from_uneven_layers(model):
    first = generate(model)
    cache, tokens = first.past_key_values, first.sequences
    layer = cache.layers[1]
    layer.keys, layer.values = layer.keys[:, :, 3:].clone(), layer.values[:, :, 3:].clone()
    mask = torch.ones_like(tokens)
    return generate(model, input_ids=tokens, attention_mask=mask, past_key_values=cache)


def without_its_first_layer(model):
    del model.model.layers[0]
    return generate(model)


def as_a_copy_with_another_head(model):
    twin = copy.copy(model)
    twin._modules = model._modules | {"lm_head": copy.deepcopy(model.lm_head)}
    twin.lm_head.weight.data.neg_()
    return generate(twin)


def cap_logits(model, cache, tokens):
    model.config.final_logit_softcapping = 0.3


CALLS = {
    "a criterion rewrites the token": ("llama", rewriting_a_token),
    "a processor evicts keys": ("llama", with_a_processor(evict)),
    "a processor looks ahead": ("llama", with_a_processor(look_ahead)),
    "a processor edits the config": ("gemma2", with_a_processor(cap_logits)),
    "layers of two lengths": ("llama", from_uneven_layers),
    "a deleted layer": ("gemma2", without_its_first_layer),
    "a shallow copy": ("llama", as_a_copy_with_another_head),
    "chosen logits": ("llama", lambda model: generate(model, logits_to_keep=torch.tensor([0]))),
}


@pytest.mark.parametrize("case", CALLS)
def test_it_gives_stocks_text(twins, case):
    name, call = CALLS[case]
    assert_same_text(*map(call, twins(name)))


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_processor_may_go_on_from_a_copy_of_the_cache_on_the_fast_path(graph_device, name):
    def branch(model, cache, tokens):
        logits.append(model(tokens[:, :1], past_key_values=copy.deepcopy(cache)).logits)

    logits, model = [], shrunk(name).to(graph_device)
    expected = with_a_processor(branch)(model)
    optpipe.optimize(model, "auto", strict=True)
    assert_same_text(with_a_processor(branch)(model), expected)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def replace_the_forward(monkeypatch):
    def forward(self, **arguments):
        outputs = stock(self, **arguments)
        outputs.logits[..., 7] += 50
        return outputs

    stock = modeling_llama.LlamaForCausalLM.forward
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", wraps(stock)(forward))


def replace_a_helper(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))


def register_sdpa(monkeypatch):
    def sharper(module, query, *args, **kwargs):
        return stock(module, 3 * query, *args, **kwargs)

    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", sharper)


@pytest.mark.parametrize("patch", [replace_the_forward, replace_a_helper, register_sdpa])
def test_a_patch_of_the_library_takes_effect(twins, monkeypatch, patch):
    fast, stock = twins()
    before = generate(stock)
    patch(monkeypatch)
    assert_same_text(generate(fast), after := generate(stock))
    assert not torch.allclose(after.logits[-1], before.logits[-1], atol=1e-3)


@torch.no_grad()
def test_a_given_cache_is_returned_though_the_config_has_none(twins):
    def second_logits(model):
        model.config.use_cache = False
        tokens = prompts((5,), model.device)["input_ids"]
        cache = model(tokens, past_key_values=DynamicCache()).past_key_values
        return model(tokens[:, :1], past_key_values=cache).logits

    torch.testing.assert_close(*map(second_logits, twins()), atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_last_norm_and_the_head_may_stay_in_float32(twins):
    def logits(model):
        model.bfloat16().model.norm.float()
        model.lm_head.float()
        return model(**prompts((5,), model.device)).logits

    torch.testing.assert_close(*map(logits, twins()), atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_padding_has_stocks_logits_under_eager_attention(device, name):
    model, batch = shrunk(name, attn_implementation="eager").to(device), prompts((6, 3), device)
    expected = model(**batch).logits
    optpipe.optimize(model, "auto", strict=True)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)


def test_continuous_batching():
    def texts(model):
        sizes = {"num_blocks": 8, "block_size": 16, "max_batch_tokens": 32}
        results = model.generate_batch(
            [[5, 6, 7], [8, 9]],
            generation_config=transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
            progress_bar=False,
        )
        return [result.generated_tokens for result in results.values()]

    expected = texts(model := shrunk("llama"))
    optpipe.optimize(model, "auto")
    assert texts(model) == expected
    assert all(expected)
