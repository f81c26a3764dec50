"""`optpipe run` on a language model. transformers' own `generate` is the oracle."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaForCausalLM

from optpipe.cli import terminal
from optpipe.loading.seeded_language import placeholder_tokenizer
from optpipe.runs import subject
from optpipe.runs.text import outputs, speed
from optpipe.transforms.decode.cache_keyword import cache_among
from tests.support.cli_harness import outputs_in
from tests.support.text_harness import (  # noqa: F401
    damaged,
    save_llama,
    stock_generate,
    text_cli_fixture,
    tiny_llama,
)


def model_that_writes(text):
    """After "Once upon", it writes these bytes, which must all differ."""
    model, chain = tiny_llama(), [ord("n"), *text.encode()]
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model.model.embed_tokens.weight.data[chain[:-1]] = torch.eye(len(chain) - 1, 32)
    model.lm_head.weight.data.zero_()[chain[1:]] = torch.eye(len(chain) - 1, 32)
    return model


def test_each_row_of_a_padded_batch_is_what_stock_writes_alone(cli):
    prompts = ["a", "A longer prompt"]
    result = cli.run("--batch", 3, "--out", "run", prompts=prompts)
    saved = outputs_in("run")
    for row, prompt in enumerate([*prompts, "a"]):
        tokens, logits = stock_generate(tiny_llama(), prompt, 8)
        assert saved["tokens"][row].tolist() == tokens
        np.testing.assert_allclose(saved["logits"][row], logits, atol=1e-4)
        (path,) = Path("run").glob(f"00{row}-*.txt")
        assert path.read_bytes().decode() == placeholder_tokenizer(300).decode(tokens)
    assert "1: A longer prompt" in result.out and "Saved 3 texts" in result.out


def test_text_streams_in_whole_and_harmless_characters(cli, monkeypatch):
    text, pieces, stream_to = "é\x1b[2J\r\t🙂", [], terminal.stream_to
    save_llama(cli.model, model_that_writes(text))
    flags = "--max-new-tokens", len(text.encode())
    assert cli.run(*flags).out.startswith("é\\x1b[2J\\r\t🙂\n")
    assert cli.run(*flags, "--json").json["texts"] == [text]
    monkeypatch.setattr(terminal, "stream_to", lambda file: pieces.append)
    cli.run(*flags)
    assert pieces == [*text, "\n"]

    stream_to(file := io.TextIOWrapper(io.BytesIO(), "ascii"))("é")
    assert file.buffer.getvalue() == b"\\xe9"


def test_a_row_ends_at_its_stop_token_and_no_hidden_penalty_applies(cli):
    model = tiny_llama()
    tokens = stock_generate(model, "a", 8)[0]
    model.generation_config.update(eos_token_id=[299, tokens[2]], suppress_tokens=[tokens[0]])
    save_llama(cli.model, model)
    record = cli.run("--out", "run", "--json", prompts=["a", "bc"]).json
    saved = outputs_in("run")
    assert saved["tokens"][0].tolist() == tokens[:3] + [-1] * 5
    assert saved["tokens"][1].tolist() == stock_generate(tiny_llama(), "bc", 8)[0]
    assert record["texts"][0] == placeholder_tokenizer(300).decode(tokens[:2])
    cli.run("--out", "timed", "--benchmark", "--repeats", 1, prompts=["a", "bc"])
    assert cli("diff", "run", "timed", "--json").json["identical"]


def test_the_chat_template_is_used_unless_raw(cli):
    template = "<{{ messages[0].content }}>{% if add_generation_prompt %}!{% endif %}"
    save_llama(cli.model, chat_template=template)
    for flags, sent in (((), b"<hi>!"), (("--raw",), b"hi")):
        inputs = cli.run("--json", *flags, prompts=["hi"]).json["inputs"]
        assert inputs["prompt_tokens"] == [list(sent)]
    save_llama(cli.model, chat_template="{{ raise_exception('No.') }}")
    assert "Try --raw" in cli.run(status=2).err


def test_sampling_is_stocks_with_the_same_seed(cli):
    model, seen = tiny_llama(), []
    for seed in (1, 2):
        cli.run("--temperature", 1.5, "--seed", seed, "--out", seed)
        torch.manual_seed(seed)
        seen.append(stock_generate(model, "Once upon", 8, do_sample=True, temperature=1.5))
        assert outputs_in(seed)["tokens"].tolist() == [seen[-1][0]]
        np.testing.assert_allclose(outputs_in(seed)["logits"][0], seen[-1][1], atol=1e-4)
    assert seen[0][0] != seen[1][0]
    assert cli("diff", "--json").json["identical"]


@pytest.mark.parametrize("profile", ["llm_fast", "llm_int8"])
def test_the_shipped_profiles_run_and_pass_their_diff(cli, profile):
    record = cli.run("--profile", profile, "--json", prompts=("Once upon", "a")).json
    applied = {entry["rule"] for entry in record["report"] if entry["status"] == "applied"}
    assert {"concat_qkv", "fuse_kernels", "preallocate_cache"} <= applied
    assert record["stats"]["fallbacks"] == 0
    verdict = cli("diff", "--json").json
    assert verdict["passed"]
    assert (verdict["worst"]["kl"] > 1e-6) == (profile == "llm_int8")


def test_the_default_profile_suits_a_language_model(cli, monkeypatch):
    flags = "run", "--model", cli.model, "--prompt", "a", "--max-new-tokens", 1, "--json"
    assert cli(*flags).json["profile_name"] == "auto"
    monkeypatch.setenv("OPTPIPE_PROFILE", "stock")
    assert cli(*flags).json["profile_name"] == "stock"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt a --steps 25", "--steps is for an image or video"),
        ("--label 1", "--label is for an image or video"),
        ("--guidance 0", "--guidance is for an image or video"),
        ("--model demo", "--max-new-tokens is for a language model"),
        ("", "needs a prompt"),
        ("--prompt=", "has no tokens"),
        ("--prompt \udcff", "not text"),
        (f"--prompt {'a' * 100_001}", "at most 100,000 characters"),
        ("--prompt a --prompt-tokens 2", "one of them"),
        ("--prompt a --max-new-tokens 0", "--max-new-tokens must be from 1"),
        ("--prompt a --temperature nan", "--temperature must be"),
        ("--prompt a --temperature -1", "--temperature must be"),
        ("--prompt a --arg top_p=0.9", "Add --temperature"),
        ("--prompt a --arg temperature=1", "Use --temperature"),
        ("--prompt a --arg repetition_penalti=2", "repetition_penalty"),
        ("--prompt a --arg num_beams=2", "optpipe.compare"),
        ("--prompt a --arg repetition_penalty=0", "must be from 0.01"),
        ("--prompt a --arg repetition_penalty=null", "must be from 0.01"),
        ("--prompt a --temperature 1 --arg top_p=90", "must be from 0 to 1"),
        ("--prompt a --temperature 1 --arg top_k=0.5", "whole numbers"),
        ("--model random:llama-2-7b --batch 1024 --prompt-tokens 2048", "Lower --batch"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_bad_input_is_refused_before_the_weights_load(cli, monkeypatch, flags, message):
    monkeypatch.setattr(subject, "load_source", None)
    result = cli.run(*flags.split(), "--json", prompts=[], status=2)
    assert message in result.err
    assert (result.out, list(Path().iterdir())) == ("", [])


@pytest.mark.parametrize("profile", ["stock", "llm_fast"])
def test_rotary_positions_go_past_the_context_as_in_stock(cli, profile):
    assert not cli.run("--json", prompts=["a" * 57]).json["notes"]
    result = cli.run("--profile", profile, "--check", "--out", "run", prompts=["ab" * 31])
    assert "outgrew the model's context of 64" in result.out
    assert outputs_in("run")["tokens"].tolist() == [stock_generate(tiny_llama(), "ab" * 31, 8)[0]]


def test_a_table_of_positions_may_be_filled_and_no_more(cli):
    config = GPT2Config(vocab_size=300, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config).eval()
    save_llama(cli.model, model)
    cli.run("--out", "run", prompts=["a" * 9])
    assert outputs_in("run")["tokens"].tolist() == [stock_generate(model, "a" * 9, 8)[0]]
    with pytest.raises(IndexError):
        stock_generate(model, "a" * 10, 8)
    refusal = "context of 16. Shorten the prompt"
    assert f"{refusal}, or use --max-new-tokens 7" in cli.run(prompts=["a" * 10], status=2).err
    assert f"{refusal}." in cli.run(prompts=["a" * 17], status=2).err


def test_a_tokenizer_too_large_for_its_model_is_refused(cli):
    save_llama(cli.model, tiny_llama(vocab_size=100))
    assert "tokens that the model lacks" in cli.run(status=2).err


def test_a_random_llama_is_labelled_everywhere_and_rebuilt_by_diff(cli):
    flags = "--model", "random:llama-2-70b", "--layers", 2, "--batch", 2
    assert "(random weights, 2 layers)" in cli.run(*flags, "--out", "run", prompts=[]).out
    assert Path("run/000-16-tokens.txt").read_bytes().startswith(b"[Random weights")
    with safe_open("run/outputs.safetensors", "np") as file:
        assert "Random weights" in file.metadata()["warning"]
    assert not np.array_equal(*outputs_in("run")["tokens"])
    result = cli("diff", "--json").json
    assert result["identical"] and "Random weights" in result["notes"][0]


def test_logits_past_the_size_limit_are_kept_as_a_sketch(cli, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_LOGIT_BYTES", 3 * 300 * 4)
    cli.run("--out", "run", *damaged("rotary"))
    saved = outputs_in("run")
    assert (saved["tokens"].shape, saved["logits"].shape) == ((1, 8), (1, 3, 300))
    assert saved["top_logits"].shape == (1, 5, 64)
    assert "KL divergence" in cli("diff", status=1).out


def test_a_benchmark_times_bare_calls_and_reports_their_pace(cli, monkeypatch):
    calls, generate = [], LlamaForCausalLM.generate

    def spy(model, input_ids, attention_mask, pad_token_id, max_new_tokens, **extras):
        calls.append((max_new_tokens, *extras))
        arguments = {"attention_mask": attention_mask, "max_new_tokens": max_new_tokens}
        return generate(model, input_ids, **arguments, **extras)

    # A clock on which the first token takes 3 seconds, and each later one 2.
    clock = "optpipe.measure.timing.perf_counter", lambda: sum(1 + 2 * call[0] for call in calls)
    monkeypatch.setattr(LlamaForCausalLM, "generate", spy)
    monkeypatch.setattr(*clock)
    monkeypatch.setattr(speed, "peak_bandwidth", lambda device: 100_000)
    sides = cli.run("--benchmark", "--repeats", 2, "--batch", 3, "--json").json["benchmark"]
    assert calls == 2 * [*[(8,)] * 4, *[(1,)] * 3, (8, "logits_processor")]

    model = tiny_llama()
    cache = model(torch.ones(3, 9 + 4).long()).past_key_values
    read = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    read += 4 * model.num_parameters(exclude_embeddings=True) + sum(
        b.nbytes for b in model.buffers()
    )
    for side in sides.values():
        assert (side["first_token_seconds"], side["tokens_per_second"]) == (3, 3 / 2)
        assert side["bandwidth_share"] == pytest.approx(read / 2 / 100_000)
        assert (side["kl"], side["top1"], side["failures"]) == (0, 1, [])


def test_one_token_has_no_pace(cli):
    lines = cli.run("--benchmark", "--repeats", 1, "--max-new-tokens", 1).out.splitlines()
    assert "tokens a second - -" in [" ".join(line.split()) for line in lines]


@pytest.mark.parametrize(
    ("how", "message"), [("decoding", "above max_kl"), ("choice", "token 7 of row 0 is not")]
)
def test_a_benchmark_of_a_wrong_rewrite_fails(cli, how, message):
    assert message in cli.run("--benchmark", "--repeats", 1, *damaged(how), status=1).out


def test_against_compile_is_transformers_compiled_static_cache(cli, monkeypatch):
    caches = set()

    def fake_compile(function, **options):
        return lambda **inputs: caches.add(type(cache_among(inputs))) or function(**inputs)

    monkeypatch.setattr(torch, "compile", fake_compile)
    monkeypatch.setenv("CXX", "sh")
    sides = cli.run("--against", "compile", "--repeats", 1, "--json").json["benchmark"]
    assert [cache.__name__ for cache in caches] == ["StaticCache"]
    assert sides["compile"]["failures"] == []


def test_weights_count_as_they_are_stored_and_once():
    model = tiny_llama(tie_word_embeddings=True)
    everything = 4 * model.num_parameters() + sum(buffer.nbytes for buffer in model.buffers())
    assert speed.weight_bytes(model) == everything
    model.lm_head = nn.Module()
    model.lm_head.register_buffer("weight_q", torch.zeros(300, 32, dtype=torch.int8))
    model.lm_head.register_buffer("view", model.lm_head.weight_q[100:200])
    assert speed.weight_bytes(model) == everything - 3 * 300 * 32


def test_the_peak_bandwidth_of_an_h100(monkeypatch):
    gpu = SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    assert speed.peak_bandwidth(torch.device("cuda")) == pytest.approx(3.35e12, rel=0.001)
    assert speed.peak_bandwidth(torch.device("cpu")) is None


@pytest.mark.gpu
def test_a_gpu_states_its_bandwidth_and_a_random_llama_runs_on_it(cli):
    assert 1e11 < speed.peak_bandwidth(torch.device("cuda")) < 2e13
    cli.run("--model", "random:llama-2-7b", "--device", "cuda", "--benchmark", "--repeats", 1)
    cli("diff", "--reference", "float32")
