"""Running the command line in this process, on a tiny saved model."""

import json
from dataclasses import dataclass

import pytest
from safetensors.numpy import load_file

from optpipe.cli import main
from tests.support.models import tiny_pipeline


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse_constant)


class Cli:
    def __init__(self, capsys, model):
        self.capsys = capsys
        self.model = model

    def __call__(self, *arguments, status=0):
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        result = Result(stop.value.code or 0, *self.capsys.readouterr())
        assert result.status == status, result
        return result

    def run(self, *flags, status=0):
        """A later flag overrides these."""
        quick = ("--model", self.model, "--steps", 2, "--device", "cpu")
        return self("run", *quick, *flags, status=status)


@pytest.fixture(name="cli")
def cli_fixture(capsys, monkeypatch, tmp_path):
    """Works in an empty folder, beside which a tiny model is saved."""
    tiny_pipeline().save_pretrained(tmp_path / "model")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("OPTPIPE_DEBUG", raising=False)
    return Cli(capsys, tmp_path / "model")


def outputs_in(folder):
    return load_file(f"{folder}/outputs.safetensors")


def break_the_rewrite(monkeypatch):
    """Make the fused forward mix up its shifts, scales and gates."""
    from optpipe.families.dit.fused import FusedDiT

    correct = FusedDiT.modulation_table

    def mixed_up(*args, **kwargs):
        return [[m.roll(48, -1) for m in row] for row in correct(*args, **kwargs)]

    monkeypatch.setattr(FusedDiT, "modulation_table", mixed_up)
