"""`--arg` for `generate`. The oracle is transformers, and the weights are random."""

import json
from pathlib import Path

import pytest
import torch

from optpipe.runs.folder import open_batches, open_run
from tests.support.cli_harness import outputs_in
from tests.support.text_harness import (
    damaged,
    save_llama,
    stock_generate,
    text_cli_fixture,  # noqa: F401
    tiny_llama,
)

SAMPLING = {"do_sample": True, "temperature": 20.0}


def flags_for(arguments):
    return [word for name, value in arguments.items() for word in ("--arg", f"{name}={value}")]


def sampled(prompt, seed, **arguments):
    model = tiny_llama()
    torch.manual_seed(seed)
    return stock_generate(model, prompt, 8, **SAMPLING, **arguments)[0]


@pytest.mark.parametrize(
    "arguments",
    [{"top_p": 0.3}, {"top_k": 0}, {"top_k": 3}, {"min_p": 0.9}, {"repetition_penalty": 0.05}],
    ids=str,
)
def test_an_argument_acts_as_in_stock_alone_and_in_rows(cli, arguments):
    flags = "--temperature", 20, "--profile", "llm_fast", "--check", *flags_for(arguments)
    expected = sampled("Once upon", 0, **arguments)
    assert expected != sampled("Once upon", 0)
    record = cli.run(*flags, "--out", "run", "--json").json
    assert outputs_in("run")["tokens"].tolist() == [expected]
    assert (record["format_version"], record["inputs"]["arguments"]) == (4, arguments)

    Path("rows.txt").write_text("Once upon\na\n")
    cli.run(*flags, "--inputs", "rows.txt", "--out", "rows", prompts=[])
    (batch,) = open_batches(open_run(Path("rows")))
    assert batch.outputs.tokens.tolist() == [expected, sampled("a", 1, **arguments)]
    assert batch.record.format_version == 4


def test_a_penalty_ignores_padding_and_hides_no_wrong_token(cli):
    flags = "--arg", "repetition_penalty=0.05"
    assert "repetition_penalty=0.05" in cli.run(*flags, "--out", "both", prompts=["a", "bcd"]).out
    cli.run(*flags, "--out", "alone", prompts=["a"])
    both, alone = outputs_in("both"), outputs_in("alone")
    torch.testing.assert_close(both["logits"][0], alone["logits"][0], atol=1e-2, rtol=1e-3)
    expected = stock_generate(tiny_llama(), "a", 8, repetition_penalty=0.05)[0]
    assert both["tokens"][0].tolist() == expected
    wrong = cli.run(*flags, *damaged("choice"), "--benchmark", "--repeats", 1, status=1)
    assert "is not the likeliest" in wrong.out


def test_runs_with_other_arguments_are_not_compared_and_damaged_ones_are_refused(cli):
    assert cli.run("--out", "plain", "--json").json["format_version"] == 1
    cli.run("--arg", "repetition_penalty=2", "--out", "run")
    assert "repetition_penalty" in cli("diff", "plain", "run", status=2).err
    record = json.loads(Path("run/run.json").read_text())
    record["inputs"]["arguments"] = {"custom_generate": "a/b"}
    Path("run/run.json").write_text(json.dumps(record))
    assert "damaged" in cli("diff", "run", status=2).err


def test_ignored_settings_are_named_with_the_flags_that_follow_them(cli):
    assert not cli.run("--json").json["notes"]
    model = tiny_llama()
    stated = {"top_p": 0.3, "top_k": 50, "repetition_penalty": 1.5, "max_length": 99}
    model.generation_config.update(**SAMPLING, **stated)
    save_llama(cli.model, model)
    (note,) = cli.run("--json").json["notes"]
    assert "do_sample=True, temperature=20.0, top_p=0.3, repetition_penalty=1.5." in note

    assert not cli.run(*note.split("`")[1].split(), "--out", "run", "--json").json["notes"]
    torch.manual_seed(0)
    assert outputs_in("run")["tokens"].tolist() == [stock_generate(model, "Once upon", 8)[0]]
