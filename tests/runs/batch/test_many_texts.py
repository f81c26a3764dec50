"""`--inputs`, for language models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import GPT2Config

from optpipe.runs import subject
from optpipe.runs.batch.judge import rows_of
from optpipe.runs.folder import open_run
from optpipe.runs.text import outputs
from tests.support.rows_harness import in_processes, write
from tests.support.text_harness import (  # noqa: F401
    SIZES,
    damaged,
    save_llama,
    text_cli_fixture,
    tiny_llama,
)

PROMPTS = ["Once upon a time", "a", "Why?", "a", "The end"]


def run(cli, *flags, status=0):
    return cli.run(*write("a.txt", *PROMPTS), *flags, prompts=(), status=status)


def tokens_in(folder):
    return [row.outputs.tokens[0].tolist() for row in rows_of(open_run(Path(folder)))]


def sampled_alone(model, temperature):
    expected = []
    for seed, prompt in enumerate(PROMPTS):
        torch.manual_seed(seed)
        options = {"do_sample": True, "temperature": temperature} if temperature else {}
        tokens = torch.tensor([list(prompt.encode())], device=model.device)
        mask = torch.ones_like(tokens)
        whole = model.generate(tokens, attention_mask=mask, max_new_tokens=8, **options)
        expected.append(whole[0, tokens.shape[1] :].tolist())
    return expected


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_each_row_is_what_stock_writes_for_it_alone(cli, device, temperature):
    model = tiny_llama(eos_token_id=list(range(260, 300)))
    save_llama(cli.model, model)
    expected = sampled_alone(model.to(device), temperature)
    assert len(set(map(len, expected))) > 1, "Rows must end at different steps"
    flags = "--temperature", temperature, "--profile", "llm_fast"
    flags += "--device", device, "--dtype", "float32"
    run(cli, *flags, "--batch", 2, "--out", "a", "--check")
    timed = ("--benchmark", "--repeats", 1) if temperature else ()
    run(cli, *flags, "--batch", 5, "--out", "b", *timed)
    assert tokens_in("a") == tokens_in("b") == expected
    assert Path("a/batches/000002-000003/000002-Why.txt").is_file()
    cli("diff", "a", "b")


def test_the_worst_rows_have_the_figures_of_an_ordinary_diff(cli):
    run(cli, "--out", "stock", "--batch", 3)
    run(cli, *damaged("decoding"), "--out", "bad", "--batch", 2)
    cli.run(*damaged("decoding"), "--out", "plain", prompts=PROMPTS)
    plain = cli("diff", "plain", "--json", status=1).json
    assert plain["worst"]["first_difference"] is not None
    for folders in (["bad"], ["stock", "bad"]):
        found = cli("diff", *folders, "--json", status=1).json
        numbers, divergences = found["many"]["numbers"], [row["kl"] for row in found["rows"]]
        assert divergences == sorted(divergences, reverse=True)
        np.testing.assert_allclose(divergences, [plain["rows"][n]["kl"] for n in numbers], 1e-3)
        assert found["baseline_texts"] == [plain["baseline_texts"][n] for n in numbers]
    names = sorted(path.name for path in Path("bad").iterdir())
    assert names == [".lock", "batches", "diff.json", "run.json"]


def test_ranks_that_split_the_model_compute_every_row_together(cli):
    flags = "run", "--model", cli.model, "--profile", "parallel", "--device", "cpu"
    flags += "--max-new-tokens", 8, "--temperature", 1.5, "--check", "--json"
    expected = sampled_alone(tiny_llama(), 1.5)
    for name, inputs in ("rows", write("a.txt", *PROMPTS[:3])), ("one", ("--prompt", PROMPTS[0])):
        first, second = in_processes(2, *flags, *inputs, "--out", name)
        assert (first[0], second[:2]) == (0, (0, "")), first
        report = {entry["rule"]: entry["status"] for entry in json.loads(first[1])["report"]}
        assert report["parallel"] == "applied"
    cli("diff", "rows")
    assert tokens_in("rows") == expected[:3]
    assert tokens_in("one") == expected[:1]
    assert sorted(path.name for path in Path().iterdir()) == ["a.txt", "one", "rows"]


def test_a_row_keeps_only_the_logits_that_fit(cli, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_ROW_LOGIT_BYTES", 3 * 4 * SIZES["vocab_size"])
    done = run(cli, *damaged("rotary"), "--out", "r", "--check", status=1)
    assert ") parts from the baseline" in done.out
    assert open_run(Path("r")).outputs.logits.shape == (5, 3, SIZES["vocab_size"])


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_fault_after_the_kept_logits_is_caught(cli, monkeypatch, temperature):
    monkeypatch.setattr(outputs, "MAX_ROW_LOGIT_BYTES", 3 * 4 * SIZES["vocab_size"])
    flags = *write("a.txt", "Once", "Why?"), "--temperature", temperature
    cli.run(*flags, "--out", "stock", prompts=())
    cli.run(*flags, *damaged("late"), "--out", "bad", prompts=())
    for folders in (["bad"], ["stock", "bad"], ["bad", "stock"], ["bad/batches/000000-000001"]):
        found = cli("diff", *folders, "--json", status=1).json
        assert [(row["top1"], row["kl"] > 1) for row in found["rows"]] == [(0.5, True)] * 2
    assert cli("diff", "bad", "--blame", "--json", status=1).json["blame"]["rule"] == "damage"


def test_a_long_prompt_is_refused_by_its_line_before_the_model_loads(cli, monkeypatch):
    GPT2Config(vocab_size=300, n_positions=64).save_pretrained(cli.model)  # Its positions end.
    monkeypatch.setattr(subject, "load_source", None)
    error = cli.run(*write("a.txt", "a", "b" * 60), prompts=(), status=2).err
    assert "a.txt, line 2: A prompt of 60 tokens" in error
