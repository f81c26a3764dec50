"""`optpipe diff` on text, and its measures."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch.nn import functional

import optpipe
from optpipe.profile import Tolerance
from optpipe.runs import subject
from optpipe.runs.text.metrics import compare
from optpipe.runs.text.outputs import TextOutputs
from tests.support.cli_harness import outputs_in
from tests.support.text_harness import (  # noqa: F401
    Damage,
    damaged,
    save_llama,
    stock_generate,
    text_cli_fixture,
    tiny_llama,
)

STORED = Path(__file__).parents[2] / "stored_runs"


def greedy(logits):
    return TextOutputs(logits.argmax(-1).numpy(), logits.numpy(), choices=1)


def divergence(expected, actual):
    first, second = (logits.double().log_softmax(-1) for logits in (expected, actual))
    return functional.kl_div(second, first, reduction="batchmean", log_target=True).item()


@pytest.mark.parametrize("seed", range(3))
def test_measures_equal_pytorchs_and_stop_at_a_rows_end(seed):
    first, noise = torch.randn(2, 2, 20, 50, generator=torch.Generator().manual_seed(seed))
    second = first + noise * torch.tensor([0.1, 0.5])[:, None, None]
    baseline, candidate = greedy(first), greedy(second)
    baseline.tokens[1, 15:] = candidate.tokens[1, 15:] = -1
    agreement = compare(baseline, candidate, "float32")
    for found, a, b in zip(agreement.rows, (first[0], first[1, :15]), second, strict=True):
        b, tokens = b[: len(a)], a.argmax(-1)
        same = (b.argmax(-1) == tokens).tolist()
        before, after = (functional.cross_entropy(x.double(), tokens).exp().item() for x in (a, b))
        assert found.kl == pytest.approx(divergence(a, b))
        assert found.perplexity_change == pytest.approx(after / before - 1)
        assert found.top1 == np.mean(same)
        assert found.first_difference == (None if all(same) else same.index(False))
    assert (agreement.worst.kl, agreement.worst.top1) == (found.kl, found.top1)


def test_top1_alone_can_fail_and_a_tie_is_as_wide_as_the_dtypes_rounding():
    first, second = torch.tensor([[[20, 19.75, 0]]]), torch.tensor([[[19.75, 20, 0]]])
    limits = Tolerance(max_kl=1, min_top1=1)
    assert compare(greedy(first), greedy(second), "bfloat16").failures(limits) == []
    (failure,) = compare(greedy(first), greedy(second), "float16").failures(limits)
    assert "below min_top1" in failure


def test_defaults_fill_only_the_limits_on_logits():
    assert Tolerance(max_kl=0).for_logits("bfloat16") == Tolerance(max_kl=0, min_top1=0.95)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_near_tie_that_flips_is_no_damage(cli, dtype):
    model = tiny_llama()
    (first,), _ = stock_generate(model, "Once upon", 1)
    model.lm_head.weight.data[-1] = model.lm_head.weight.data[first]
    save_llama(cli.model, model)
    cli.run("--dtype", dtype, *damaged("tie"))
    result = cli("diff", "--json").json
    worst = result["worst"]
    assert (worst["first_difference"], worst["top1"]) == (0, 1)
    assert worst["near_ties"] > 0 and result["texts"] != result["baseline_texts"]
    assert "Row 0 parts from the baseline at new token 0" in cli("diff").out


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("how", ["rotary", "decoding"])
def test_a_wrong_rotary_is_damage(cli, dtype, how):
    cli.run("--dtype", dtype, *damaged(how))
    assert "above max_kl" in cli("diff", status=1).out


def test_both_models_are_fed_the_runs_tokens(cli, monkeypatch):
    cli.run("--out", "a")
    cli.run("--out", "b", *damaged("rotary"))
    model = tiny_llama()
    with optpipe.optimize(model, damaged("rotary")[1]):
        tokens, actual = stock_generate(model, "Once upon", 8)
    expected = model(torch.tensor([[*b"Once upon", *tokens[:-1]]])).logits[0, -8:]

    monkeypatch.setenv("INFERENCE_OPTIMIZE", "off")  # The run's own switches count.
    for runs in (["b"], ["a", "b"]):
        worst = cli("diff", *runs, "--json", status=1).json["worst"]
        assert worst["first_difference"] < 7
        assert worst["kl"] == pytest.approx(divergence(expected, actual), rel=1e-3)
    assert os.environ["INFERENCE_OPTIMIZE"] == "off"
    assert "INFERENCE_OPTIMIZE_TRITON" not in os.environ


def test_a_wrong_run_still_fails_once_its_rule_is_mended(cli, monkeypatch):
    cli.run(*damaged("rotary"))
    monkeypatch.setattr(Damage, "rotary", lambda *args: None)
    assert "above max_kl" in cli("diff", status=1).out


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_fails_even_on_both_sides(cli, temperature):
    assert "NaN" in cli.run("--out", "a", "--temperature", temperature, *damaged("nan")).out
    for runs in (["a"], ["a", "a"]):
        assert "NaN" in cli("diff", *runs, "--json", status=1).json["failures"][0]


def test_the_float32_reference_measures_the_dtypes_rounding(cli):
    cli.run("--dtype", "bfloat16", *damaged("decoding"))
    reference = cli("diff", "--reference", "float32", "--json", status=1).json["reference"]
    assert 0 < reference["baseline"]["kl"] < 0.01
    assert reference["ratio"] > 5


def test_a_reference_that_does_not_fit_is_only_a_note(cli, monkeypatch):
    def load(source, options, real=subject.load_source):
        if options.dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(source, options)

    cli.run("--dtype", "float16")
    monkeypatch.setattr(subject, "load_source", load)
    assert "no float32 reference" in cli("diff", "--reference", "float32").out


def test_what_cannot_be_compared_is_refused(cli):
    save_llama(cli.model, chat_template="<{{ messages[0].content }}>")
    cli.run("--out", "a")
    cli.run("--out", "b", "--max-new-tokens", 2, "--temperature", 1, prompts=["b"])
    cli.run("--out", "raw", "--raw")
    message = cli("diff", "a", "b", status=2).err
    assert all(name in message for name in ("max_new_tokens: 8", "temperature", "prompts"))
    assert "--raw" in cli("diff", "a", "raw", status=2).err
    assert "holds images" in cli("diff", "a", STORED / "v1", status=2).err
    assert "has none" in cli("diff", "a", "--out", "picture.png", status=2).err
    save_llama(cli.model, tiny_llama(seed=1))
    assert "has changed" in cli("diff", "a", status=2).err


def test_a_stored_run_opens_and_needs_no_model(cli):
    shutil.copytree(STORED / "v1_text", "copy")
    assert cli("diff", STORED / "v1_text", "copy", "--json").json["identical"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record, _: record.update(kind="sound"), "its kind"),
        (lambda record, _: record.update(texts=[]), "do not fit a batch"),
        (lambda record, _: record["inputs"].pop("temperature"), "required field `temperature`"),
        (lambda record, _: record["tolerance"].clear(), "tolerance is incomplete"),
        (lambda _, arrays: arrays.pop("logits"), "no float32 `logits`"),
        (lambda _, arrays: arrays.update(tokens=arrays["tokens"] + 300), "do not fit its `logits`"),
    ],
)
def test_a_damaged_run_is_refused(cli, edit, message):
    record = json.loads((STORED / "v1_text/run.json").read_text())
    edit(record, arrays := outputs_in(STORED / "v1_text"))
    Path("run.json").write_text(json.dumps(record))
    save_file(arrays, "outputs.safetensors")
    assert message in cli("diff", ".", status=2).err
