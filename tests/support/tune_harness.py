"""A plug-in with wrong rules, and a clock that follows the rules applied."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from optpipe.measure.rounds import Visit
from optpipe.tune.bench import Bench

PLUG_IN = '''
from dataclasses import dataclass

from optpipe.rules import Fidelity, Override, Phase, Rule, Site, option


class Negated(Override):
    def forward(self, *args, **kwargs):
        return -self.inner(*args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class Wrong(Rule):
    """Claims to be exact."""

    name = "wrong"
    phase = Phase.QUANTIZE
    fidelity = Fidelity.EXACT

    path: str = option("transformer.transformer_blocks.1.ff.net.2", "")
    how: str = option("negate", "")

    def match(self, target):
        yield Site(self.path, dict(target.modules())[self.path])

    def rewrite(self, site, target):
        if self.how == "negate":
            Negated(site.subject).install(target.journal)
        if self.how == "weight":  # No override, so a fused forward still runs.
            weight = site.subject.weight.data
            weight.neg_()
            target.journal.on_undo(weight.neg_)


@dataclass(frozen=True, kw_only=True)
class WrongLast(Wrong):
    """Follows cuda_graph."""

    name = "wrong_last"
    phase = Phase.CAPTURE
'''


@pytest.fixture(name="plug_in")
def plug_in_fixture(tmp_path, monkeypatch):
    site = tmp_path / "site"
    info = site / "wrong_rules-1.0.dist-info"
    info.mkdir(parents=True)
    (site / "wrong_rules.py").write_text(PLUG_IN)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: wrong-rules\nVersion: 1.0\n")
    points = "[optpipe.rules]\nwrong = wrong_rules:Wrong\nwrong_last = wrong_rules:WrongLast"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(site)
    importlib.invalidate_caches()
    yield
    sys.modules.pop("wrong_rules", None)


def profile_file(*rules, **keys):
    Path("mine.yaml").write_text(json.dumps({"rules": rules, **keys}))
    return "--profile", "mine.yaml"


def time_by_rules(monkeypatch, cost):
    """`cost` takes the rules by name, and gives seconds and bytes. Returns the visits made."""
    visits = []

    def visit(_, profile):
        visits.append({rule.name: rule for rule in profile.rules})
        return Visit(*cost(visits[-1]))

    monkeypatch.setattr(Bench, "visit", visit)
    return visits


class InProcess:
    """Stands in for the worker's process."""

    def __init__(self, make_bench):
        self.bench = make_bench()

    def ask(self, method, *arguments, seconds=None):
        return getattr(self.bench, method)(*arguments)

    def close(self):
        pass
