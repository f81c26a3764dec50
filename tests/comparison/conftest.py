import pytest
from torch import nn

from optpipe.rules.registry import BUILT_IN
from optpipe.tune import bench
from tests.support.comparing import Scale
from tests.support.models import randomize


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "scale", Scale)
    monkeypatch.setattr(bench, "VISIT_CALLS", 1)
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.fixture
def net():
    return randomize(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32)))
