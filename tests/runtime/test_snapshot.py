"""A change to a model's Python state is noticed, and can be taken back."""

import copy

import pytest
import torch
from torch import nn

from optpipe.runtime.snapshot import Snapshot, containers_of
from optpipe.runtime.watch import Watch


def rename(mapping, old):
    mapping["renamed"] = mapping.pop(old)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "gain", True),
        lambda module: rename(vars(module), "gain"),
        lambda module: module.train(False),
        lambda module: module.register_forward_hook(print),
        lambda module: rename(module.table, "b"),
        lambda module: module.table.update(a=module.table.pop("a")),
        lambda module: module.nested["rows"].append(2),
    ],
)
def test_a_change_is_noticed_and_taken_back(change):
    module = nn.Module()
    module.table, module.nested, module.gain = {"a": 1, "b": 1}, {"rows": [1]}, 1
    before, snapshot = copy.deepcopy(vars(module)), Snapshot(containers_of(module, depth=2))
    assert snapshot.is_current()
    change(module)
    assert not snapshot.is_current()
    snapshot.restore()
    assert (module.table, module.nested) == (before["table"], before["nested"])
    assert module.training
    assert type(module.gain) is int
    assert not module._forward_hooks


def test_a_watch_ignores_an_equal_setting_but_not_an_equal_tensor():
    module = nn.Module()
    module.gain, module.tables = 1, {"first": torch.ones(1)}
    watch = Watch(module, "model")
    module.gain = 1.0
    assert watch.is_current()
    module.tables["first"] = torch.ones(1)
    assert not watch.is_current()
    module.gain = torch.ones(2)
    assert not watch.is_current()
