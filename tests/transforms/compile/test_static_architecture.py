"""Whatever decides a model's result is in its key, and a change to it is noticed."""

import argparse
import os
import sys
import types

import numpy as np
import pytest
from torch import nn

from optpipe.transforms.compile.architecture import Architecture


class Table:
    def __getitem__(self, index):
        return 2.0


class Settings(dict):
    def gain(self):
        return 2.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.args, self.flags, self.array = argparse.Namespace(scale=2.0), {"a"}, np.ones(2)
        self.table, self.settings = Table(), Settings()

    def forward(self, x):
        from activations import activate

        return activate(x) * float(os.environ.get("MODEL_GAIN", "2"))


CHANGES = {
    "namespace": lambda model, patch: patch.setattr(model.args, "scale", 5.0),
    "set": lambda model, patch: model.flags.add("b"),
    "array": lambda model, patch: model.array.fill(7),
    "operator": lambda model, patch: patch.setattr(Table, "__getitem__", lambda self, index: 3.0),
    "dict subclass": lambda model, patch: patch.setattr(Settings, "gain", lambda self: 3.0),
    "local import": lambda model, patch: patch.setattr("activations.activate", lambda x: -x),
    "environment": lambda model, patch: patch.setenv("MODEL_GAIN", "4"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_changes_the_key(monkeypatch, change):
    activations = types.ModuleType("activations")
    activations.activate = lambda x: x
    monkeypatch.setitem(sys.modules, "activations", activations)
    model = Model()
    before, twin = Architecture(model), Architecture(Model())
    assert (before.structure, before.code) == (twin.structure, twin.code)
    assert before.snapshot.is_current()

    CHANGES[change](model, monkeypatch)
    after = Architecture(model)
    assert not before.snapshot.is_current()
    assert (before.structure, before.code) != (after.structure, after.code)
