"""The examples of `optpipe.compare`, on released weights, which they download."""

import re
import runpy
from pathlib import Path

import pytest

import optpipe

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setitem(optpipe.compare.__kwdefaults__, "rounds", 1)


def test_whisper_hears_the_sentence_and_int8_passes(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["compare_whisper.py"])
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_path(str(EXAMPLES / "compare_whisper.py"))
    shown = capsys.readouterr().out
    assert "The quick brown fox jumps" in shown
    assert 0 < float(re.search(r"logits +KL +(\S+)", shown)[1]) < 0.05


def test_embeddings_pass_in_int8_and_fail_in_int4(capsys):
    pytest.importorskip("sentence_transformers")
    runpy.run_path(str(EXAMPLES / "compare_embeddings.py"))
    int8, int4 = capsys.readouterr().out.split("\nint4:\n")
    assert "passed: the outputs are within the tolerance" in int8
    assert "is above max_relative_error 0.05" in int4
