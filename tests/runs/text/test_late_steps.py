"""Steps whose logits do not fit are judged too, and short answers are judged fairly."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from optpipe.profile import Tolerance, load_profile
from optpipe.runs.text import outputs as text_outputs
from optpipe.runs.text.calling import Recorder
from optpipe.runs.text.metrics import compare
from tests.support.text_harness import SIZES, damaged, text_cli_fixture  # noqa: F401


@pytest.fixture
def two_steps_fit(monkeypatch):
    monkeypatch.setattr(text_outputs, "MAX_ROW_LOGIT_BYTES", 2 * 4 * SIZES["vocab_size"])


def run_rows(cli, *flags, status=0):
    Path("rows.txt").write_text("Once upon\nA time\n")
    return cli.run("--inputs", "rows.txt", "--out", "many", *flags, prompts=(), status=status)


def recorded(logits, kept):
    recorder = Recorder(kept)
    for step in logits.unbind(1):
        recorder(None, step)
    return recorder.outputs(np.zeros(logits.shape[:2], np.int64), choices=None)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([5, 65, 2000]), st.sampled_from([1e-3, 0.1, 3.0]))
def test_a_sketch_finds_most_of_the_divergence_and_never_more(seed, vocabulary, noise):
    draw = torch.Generator().manual_seed(seed)
    first = 5 * torch.randn(2, 6, vocabulary, generator=draw)
    second = first + noise * torch.randn(first.shape, generator=draw)
    p, q = (side.double().log_softmax(-1) for side in (first, second))
    exact = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1).mean(1)
    whole, sketched = (compare(recorded(first, n), recorded(second, n), "float32") for n in (6, 1))
    for row, expected in zip(sketched.rows, exact.tolist(), strict=True):
        assert 0.7 * expected <= row.kl <= expected * 1.001
    assert [row.top1 for row in sketched.rows] == [row.top1 for row in whole.rows]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_late_overflow_fails_though_both_sides_have_it(value):
    logits = torch.randn(1, 5, 100)
    logits[0, 4, 7] = value
    outputs = recorded(logits, 2)
    assert "NaN" in compare(outputs, outputs, "float16").failures(Tolerance())[0]


@pytest.mark.usefixtures("two_steps_fit")
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_late_damage_fails_and_a_sound_run_passes(cli, temperature):
    flags = "--check", "--temperature", temperature
    assert "KL divergence" in run_rows(cli, *flags, *damaged("late"), status=1).out
    run_rows(cli, *flags, "--profile", "auto", "--out", "sound")


@pytest.mark.usefixtures("two_steps_fit")
@pytest.mark.parametrize(("profile", "status"), [("sound", 0), ("late", 1)])
def test_a_stored_run_without_sketches_is_judged_by_its_tokens(cli, profile, status):
    run_rows(cli, *(damaged(profile) if status else ()))
    path = next(Path("many").rglob("outputs.safetensors"))
    save_file({name: load_file(path)[name] for name in ("tokens", "logits")}, path)
    assert cli("diff", "many", "--json", status=status).json["worst"]["top1"] <= 1 - status / 4


@pytest.mark.parametrize("kept", [2, 5])
def test_sampling_that_takes_an_unlikely_token_fails_though_its_logits_are_right(kept):
    logits = torch.linspace(20, 10, 1000).repeat(1, 5, 1)
    for token, failures in (49, []), (900, ["token 4 of row 0 is not one of the 50 likeliest"]):
        outputs = replace(
            recorded(logits, kept), tokens=np.array([[0, 1, 2, 3, token]]), choices=50
        )
        assert compare(outputs, outputs, "bfloat16").failures(Tolerance()) == failures


def test_a_text_that_ends_without_a_stop_token_fails(cli):
    cli.run("--out", "run")
    arrays = load_file("run/outputs.safetensors")
    save_file(
        {name: array[:, :5].copy() for name, array in arrays.items()}, "run/outputs.safetensors"
    )
    assert "row 0 ends after 5 tokens, with no stop token" in cli("diff", "run", status=1).out


def test_the_second_prompt_differs_and_is_not_shown(cli):
    result = cli.run("--check", "--json").json
    assert result["gate"]["second"]["captions"] != result["inputs"]["prompts"]
    assert result["gate"]["second"]["failures"] == []


def answers(rows, steps, misses):
    """Two tokens are nearly level, and the other one leads at the first `misses` of all steps."""
    first = torch.tensor([1.0, 0.9, -9.0]).repeat(rows, steps, 1)
    second = first.clone()
    second.view(-1, 3)[:misses, 1] = 1.1
    return compare(recorded(first, steps), recorded(second, steps), "float32")


def test_a_few_tokens_may_miss_by_chance_but_many_answers_may_not():
    limits = load_profile("llm_int8").tolerance
    assert not answers(rows=1, steps=3, misses=1).failures(limits)
    assert "2 of 3 steps agree" in answers(rows=1, steps=3, misses=1).notes(limits)[0]
    assert not answers(rows=1, steps=3, misses=0).notes(limits)
    assert not answers(rows=200, steps=1, misses=16).failures(limits)
    assert answers(rows=1, steps=3, misses=3).failures(limits)
    assert answers(rows=200, steps=1, misses=40).failures(limits)
    assert answers(rows=1, steps=128, misses=20).failures(limits)
    assert answers(rows=1, steps=3, misses=1).failures(replace(limits, full_length=None))
