"""Short prompts through a graph for each bucket of lengths."""

import pytest
import torch
from transformers import DynamicCache

import optpipe
from optpipe.transforms.decode import prefill
from tests.support import fake_graphs
from tests.support.llamas import assert_same_text, generate, prompts, tiny


def optimized(device, family="Llama", profile="llm_fast", strict=True, **settings):
    stock, fast = (tiny(family, **settings).to(device) for _ in range(2))
    return stock, fast, optpipe.optimize(fast, profile, strict=strict)


def note(applied):
    return applied.report["preallocate_cache"].note


@pytest.mark.parametrize(
    ("family", "settings"), [("Mistral", {"sliding_window": 6}), ("GPT2", {})], ids=["fused", "own"]
)
def test_one_graph_serves_a_bucket_of_lengths_and_any_padding(graph_device, family, settings):
    stock, fast, applied = optimized(graph_device, family, **settings)
    for lengths, bucket in ((3, 3), 16), ((16, 1), 16), ((1, 1), 16), ((17, 5), 32), ((2, 32), 32):
        assert_same_text(generate(fast, lengths, 3), generate(stock, lengths, 3))
        assert f"a graph of {bucket} tokens" in note(applied)
    assert applied.stats.captures == 2 + 1


def test_a_kept_cache_is_stocks_and_outlives_the_next_replay(graph_device):
    stock, fast, _ = optimized(graph_device)
    caches = [generate(fast, (n,), 1).past_key_values for n in (4, 7, 9)]
    for ours, theirs in zip(caches[1], generate(stock, (7,), 1).past_key_values, strict=True):
        torch.testing.assert_close(ours[:2], theirs[:2], atol=1e-4, rtol=0)


def test_calls_that_a_graph_cannot_start_run_eagerly_with_no_fallback(graph_device):
    stock, fast, applied = optimized(graph_device)
    embeddings = stock.model.embed_tokens(prompts((5,), graph_device)["input_ids"]).detach()
    for options, reason in (
        ({"lengths": (40,) * 5}, "long"),
        ({"input_ids": None, "inputs_embeds": embeddings}, "embeddings"),
    ):
        for _ in range(2):
            assert_same_text(generate(fast, **options), generate(stock, **options))
        assert reason in note(applied)
    chunked = {"lengths": (1, 5), "prefill_chunk_size": 2}  # Its first chunk has a row of padding.
    assert_same_text(generate(fast, **chunked), generate(stock, **chunked))


def test_a_cache_with_no_layers_yet_is_filled(graph_device):
    stock, fast, applied = optimized(graph_device, "Mistral", sliding_window=3)
    for _ in range(2):
        assert_same_text(*(generate(x, past_key_values=DynamicCache()) for x in (fast, stock)))
    assert "a graph" in note(applied)


def test_a_length_is_captured_when_it_comes_again(graph_device, monkeypatch):
    monkeypatch.setattr("optpipe.transforms.cuda_graphs.graphs.MAX_EAGER_RUNS", 32)
    _, fast, applied = optimized(graph_device)
    for captures in (0, 1, 1):
        generate(fast, new=1)
        assert applied.stats.captures == captures


@pytest.mark.parametrize("strict", [False, True])
def test_after_warmup_no_length_captures_anything(graph_device, strict):
    stock, fast, applied = optimized(graph_device, strict=strict)
    applied.warmup(**prompts((5,), graph_device))
    warm = applied.stats
    for length, how in (20, "eager"), (20, "eager"), (9, "a graph"):
        assert_same_text(generate(fast, (length,)), generate(stock, (length,)))
        assert how in note(applied)
    assert applied.stats == warm


def test_prefills_give_way_to_steps(graph_device):
    profile = {"rules": ["preallocate_cache", {"cuda_graph": {"max_graphs": 2}}]}
    stock, fast, applied = optimized(graph_device, profile=profile)
    for lengths in (5,), (5, 5):
        applied.warmup(**prompts(lengths, graph_device))
    for lengths in (5,), (5, 5):
        assert_same_text(generate(fast, lengths), generate(stock, lengths))


def test_a_graph_that_disagrees_on_first_use_is_never_used(graph_device, monkeypatch):
    attend = prefill.prefill_attention
    monkeypatch.setattr(prefill, "prefill_attention", lambda *given: -attend(*given))
    stock, fast, applied = optimized(graph_device, strict=False)
    for _ in range(2):
        assert_same_text(generate(fast), generate(stock))
    assert applied.stats.reasons == {"a prefill's graph gave other logits than the model": 1}


def test_a_changed_model_gets_a_new_graph(graph_device):
    stock, fast, _ = optimized(graph_device)
    for scale in (1, 1, 3, 1):
        for model in (stock, fast):
            layer = model.model.layers[0].mlp.down_proj
            layer.weight.data = layer.weight * scale
        for _ in range(2):
            assert_same_text(generate(fast, new=1), generate(stock, new=1))


def test_a_conversation_goes_on_eagerly(graph_device):
    stock, fast, applied = optimized(graph_device)

    def converse(model):
        first = generate(model)
        tokens = first.sequences.repeat(1, 2)
        given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return generate(model, past_key_values=first.past_key_values, **given)

    for _ in range(2):
        assert_same_text(converse(fast), converse(stock))
    assert "from a cache" in note(applied)


def test_the_real_kernels_replay_a_prefill(triton_device, monkeypatch):
    if triton_device == "cpu":
        fake_graphs.see_kernels(monkeypatch)
    monkeypatch.setattr(prefill, "LEAST_BUCKET", 4)
    monkeypatch.setattr(prefill, "MAX_TOKENS", 4)
    stock, fast, applied = optimized(triton_device, "Qwen3", num_hidden_layers=1, head_dim=16)
    for length in (1, 3):
        assert_same_text(generate(fast, (length,), 1), generate(stock, (length,), 1))
    assert "a graph" in note(applied)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Qwen3Moe", "Gemma3Text", "GPT2"])
def test_a_prefill_is_a_graph_in_16_bits(family):
    model = tiny(family, hidden_size=256, head_dim=64).to("cuda", torch.bfloat16)
    applied = optpipe.optimize(model, "llm_fast", strict=True)
    for lengths in (5, 2), (9, 16):
        assert generate(model, lengths).logits[-1].isfinite().all()
    assert "a graph" in note(applied)
