"""Listings, refusals and exit statuses."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import optpipe
from optpipe.rules.registry import BUILT_IN
from optpipe.runs import files
from optpipe.runs.media.calling import Caller
from tests.support.cli_harness import cli_fixture  # noqa: F401

STORED = Path(__file__).parents[1] / "stored_runs" / "v1"
WITHOUT_TORCH = """
import sys
from optpipe.cli import main
for line, status in [
    ("--help", 0), ("run --help", 0), ("--version", 0), ("rules", 0), ("profiles", 0),
    ("rules cuda_graph", 0), ("run --profile dit_fats", 2), ("run --steps 0", 2),
    ("run --out /", 2), ("run --model absent.pt", 2), ("diff", 2), ("diff RUN RUN --out .", 0),
]:
    try:
        main([sys.argv[1] if word == "RUN" else word for word in line.split()])
    except SystemExit as stop:
        assert (stop.code or 0) == status, line
    assert "torch" not in sys.modules, line
"""


def test_listings_refusals_and_saved_runs_need_no_torch(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(Path(optpipe.__file__).parents[1])}
    copy = shutil.copytree(STORED, tmp_path / "copy")  # A diff writes into the run that it judges.
    command = [sys.executable, "-c", WITHOUT_TORCH, copy]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", ["", "run", "tune", "diff", "cache", "cache list"])
def test_help_shows_no_value_for_a_switch(cli, command):
    shown = cli(*command.split(), "--help").out
    assert "--help" in shown and "bool" not in shown.lower()


def test_listings(cli):
    assert cli("--version").out == f"optpipe {optpipe.__version__}\n"
    listing = cli("rules").out
    assert all(name in listing for name in BUILT_IN)
    manual = cli("rules", "CUDA_Graph").out
    assert all(text in manual for text in ("capture", "exact", "max_graphs", "replay"))
    assert "list[str]" in cli("rules", "remap_keys").out
    assert "Did you mean 'concat_qkv'" in cli("rules", "concat_kqv", status=2).err
    assert "dit_fast" in cli("profiles").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "--steps must be from 1"),
        ("--steps 1001", "at most 1000"),
        ("--seed -1", "--seed must be"),
        ("--batch 5000", "--batch must be"),
        ("--guidance nan", "finite"),
        ("--dtype int4", "float16"),
        ("--device gpu", "cuda"),
        ("--against tensorrt", "compile"),
        ("--repeats 3", "Add --benchmark"),
        ("--label 1 --label 2 --batch 1", "Raise --batch"),
        ("--label 1001", "from 0 to 1000"),
        ("--label -1", "from 0 to 1000"),
        ("--label dog", "does not name its classes"),
        ("--model demo --label red_circel", "Did you mean 'red circle'"),
        ("--prompt dog", "Use --label"),
        ("--size 32", "only images of 16 px"),
        ("--out ../model", "not an empty folder"),
        ("--out ../model/model_index.json/run", "Not a directory"),
        ("--out .", "cannot replace"),
        (f"--out {'x' * 300}", "too long"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_is_refused_and_leaves_nothing(cli, flags, message):
    result = cli.run(*flags.split(), "--json", status=2)
    assert message in result.err
    assert result.out == ""
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("name", ["INFERENCE_OPTIMIZE", "INFERENCE_OPTIMIZE_TRITON"])
def test_a_bad_switch_is_refused(cli, monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    result = cli.run(status=2)
    assert f"{name}='maybe'" in result.err
    assert "Loading" not in result.err


def test_users_text_stays_text(cli):
    result = cli.run("--label", "[/red]\x1b[2J:smile:", status=2)
    assert "[/red]\\x1b[2J:smile:" in result.err


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("kernel failed\nat length"), "RuntimeError: kernel failed ("),
        (torch.OutOfMemoryError("CUDA out of memory. Tried..."), "smaller --batch"),
        (MemoryError(), "Out of memory"),
    ],
)
def test_a_failure_is_one_line_unless_debugging(cli, monkeypatch, error, message):
    def fail(self):
        raise error

    monkeypatch.setattr(Caller, "record", fail)
    printed = cli.run(status=3).err
    assert message in printed.splitlines()[-1]
    assert "Traceback" not in printed
    monkeypatch.setenv("OPTPIPE_DEBUG", "1")
    assert "Traceback" in cli.run(status=3).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_save_leaves_nothing(cli, monkeypatch, number):
    monkeypatch.setattr(files, "with_alpha", lambda image: signal.raise_signal(number))
    # A shell starts its background jobs with Ctrl-C ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert "Interrupted" in cli.run("--out", "run", status=128 + number).err
    finally:
        signal.signal(signal.SIGINT, previous)
    assert list(Path().iterdir()) == []
