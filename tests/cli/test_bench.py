"""`optpipe bench`. Its runs are made in this process here, and in their own in test_packaging."""

import io
import itertools
import json
import shlex
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from optpipe.cli import main
from optpipe.figures import duration
from optpipe.report.markdown import escape
from optpipe.runs import identity
from optpipe.runs.folder import read_record
from optpipe.runs.media.calling import Caller
from optpipe.runs.text.calling import TextCaller
from optpipe.tune import lineup
from tests.support.cli_harness import break_the_rewrite, cli_fixture  # noqa: F401
from tests.support.text_harness import shrink_random_llamas

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    def optpipe(arguments):
        with pytest.raises(SystemExit) as stop, redirect_stdout(io.StringIO()):
            main(arguments)
        return stop.value.code or 0

    monkeypatch.setattr(lineup, "_optpipe", optpipe)
    monkeypatch.setattr("gc.collect", lambda: 0)
    for caller in Caller, TextCaller:  # Compiling takes minutes.
        monkeypatch.setattr(caller, "compiled", lambda _: nullcontext())


def bench(cli, *flags, status=0):
    quick = "--model", cli.model, "--steps", 1, "--repeats", 1, "--device", "cpu", "--out", "out"
    return cli("bench", *quick, *flags, status=status)


def table_in(page):
    """As a Markdown parser reads it: each row's cells by header, by the row's name."""
    rows, tokens = [], MARKDOWN.parse(page)
    for before, token in itertools.pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif before.type in ("th_open", "td_open"):
            rows[-1].append("".join(child.content for child in token.children))
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[1:]}


def test_the_table_has_the_figures_of_the_saved_runs(cli):
    page = bench(cli).out
    table = table_in(page)
    assert list(table) == ["stock", "torch.compile", "auto", "turbo"]
    first, second = (read_record(Path("out", name)).benchmark for name in ("1-auto", "2-turbo"))
    sides = first["stock"], first["compile"], first["optimized"], second["optimized"]
    for row, side in zip(table.values(), sides, strict=True):
        assert row["time"] == duration(side["median_seconds"])
        for column, rival in ("speed-up", sides[0]), ("over torch.compile", sides[1]):
            ratio = rival["median_seconds"] / side["median_seconds"]
            assert row[column].split()[0] == f"{ratio:.2f}x"
    assert "compile" not in second and table["torch.compile"]["PSNR"] == "identical"
    assert table["auto"]["PSNR"] == f"{sides[2]['psnr']:.1f} dB"
    assert table["auto"]["tolerance"] == "passed" and "auto applied concat_qkv" in page
    assert f"torch {identity.versions()['torch']}" in page and "### model on CPU" in page
    assert Path("out/table.md").read_text() == page
    assert str(cli.model.parent) not in page and "andom weights" not in page


def test_text_on_random_weights_names_the_gpu_and_its_command_runs_again(cli, monkeypatch):
    shrink_random_llamas(monkeypatch)
    hardware = {"device": "cuda:0", "name": "Some GPU", "threads": 1}
    monkeypatch.setattr(identity, "hardware", lambda _: hardware)
    flags = "--model random:llama-2-7b --layers 1 --max-new-tokens 2 --repeats 1 --no-compile"
    page = cli("bench", *flags.split(), "--prompt", "```\n- it's").out
    assert "(random weights) on Some GPU" in page and "**Random weights:" in page
    table = table_in(page)
    assert list(table) == ["stock", "auto", "llm_int8"]
    assert float(table["llm_int8"]["KL"]) > float(table["auto"]["KL"])
    assert MARKDOWN.parse(page)[-1].content.startswith("optpipe bench --model random:llama-2-7b")

    page = cli("bench", *flags.split(), "--profile", "stock").out
    again = cli(*shlex.split(MARKDOWN.parse(page)[-1].content)[1:]).out
    assert again.splitlines()[-2] == page.splitlines()[-2] and "stock applied no rule" in again


def test_wrong_outputs_and_errors_are_shown_and_cost_no_other_row(cli, monkeypatch):
    break_the_rewrite(monkeypatch)
    monkeypatch.setattr(Caller, "compiled", lambda _: 1 / 0)
    Path("a|*b*.yaml").write_text(json.dumps({"rules": [{"compile": {"components": ["x"]}}]}))
    result = bench(cli, "--profile", "auto", "--profile", "a|*b*.yaml", status=3)
    table = table_in(result.out)
    assert table["auto"]["tolerance"] == "FAILED" and "auto failed: " in result.out
    assert table["torch.compile"]["time"] == table["a|*b*"]["time"] == "did not run"
    assert "ZeroDivisionError" in result.err and "compile found no 'x'" in result.err


def test_every_row_has_the_first_ones_dtype(cli):
    Path("half.yaml").write_text("dtype: bfloat16\nrules: []")
    bench(cli, "--profile", "half.yaml", "--profile", "auto", "--no-compile")
    assert read_record(Path("out/2-auto")).inputs.model.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--profile auto --profile turbbo", "turbo"),
        ("--repeats 0", "--repeats must be"),
        ("--max-new-tokens 2", "is for a language model"),
        ("--label 99999", "Nothing was measured"),
        ("--out ../model", "not an empty folder"),
    ],
)
def test_bad_input_leaves_nothing(cli, flags, message):
    result = bench(cli, *flags.split(), status=2)
    assert message in result.err and "Trying again" not in result.err
    assert (result.out, list(Path().iterdir())) == ("", [])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab1_*`|\\[]()<>!&#;~:/.-"))
def test_text_stays_text_in_a_cell(text):
    page = f"| a | b |\n|---|---|\n| x | {escape(text)} |"
    assert table_in(page)["x"]["b"] == text
    assert {child.type for token in MARKDOWN.parse(page) for child in token.children or ()} == {
        "text"
    }
