"""A graph is launched before the model is checked, but only where that is safe."""

import pytest
import torch
from torch import nn

import optpipe
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.watch import Watch
from optpipe.transforms.cuda_graphs import cuda
from optpipe.transforms.cuda_graphs.graphs import GraphCache
from tests.support import fake_graphs
from tests.support.calls import assert_agrees, generate
from tests.support.models import tiny_pipeline


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def events(device, monkeypatch):
    """Each launch of a graph and each full check of a model, in order."""
    seen, record, unchanged = [], cuda.record, Watch._unchanged

    def noting_record(*args):
        replay, outputs = record(*args)
        return lambda: seen.append("launch") or replay(), outputs

    monkeypatch.setattr(cuda, "record", noting_record)
    monkeypatch.setattr(Watch, "_unchanged", lambda w: seen.append("check") or unchanged(w))
    return seen


def move_a_weight(model):
    model[1].weight.data = model[1].weight.data + 1


def shorten_a_weight(model):
    model[1].weight.data = model[1].weight.data[:2]


def move_its_storage(model):
    storage = model[1].weight.untyped_storage()
    storage.resize_(2 * storage.nbytes())


CHANGES = {
    "nothing": (lambda model: None, ["launch", "check"]),
    "a setting": (lambda model: setattr(model[2], "negative_slope", 0.5), ["launch", "check"]),
    "a transposed weight": (lambda model: model[1].weight.t_(), ["launch", "check"]),
    "a shortened weight": (shorten_a_weight, ["launch", "check"]),
    "a weight": (move_a_weight, []),
    "a storage": (move_its_storage, []),
    "a table": (lambda model: model.set_submodule("0", nn.Embedding(9, 4)), ["launch", "check"]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_discards_the_result_or_prevents_the_launch(device, events, name):
    change, expected_events = CHANGES[name]
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.LeakyReLU()).to(device)
    watch, graphs = Watch(model, "model"), GraphCache(Monitor(True), 2)
    tokens = torch.tensor([1, 4], device=device)
    graphs.run("key", watch, model, [tokens.flip(0)])
    change(model)
    events.clear()
    result = graphs.run_ahead("key", watch, [tokens], watch.is_current)
    assert events == expected_events
    if name == "nothing":
        assert torch.equal(result, model(tokens))
    else:
        assert result is None


def test_the_whole_loop_is_launched_first(device, events):
    pipe = tiny_pipeline().to(device)
    expected = generate(pipe, seed=1)
    optpipe.optimize(pipe, "dit_fast", strict=True)
    generate(pipe)
    events.clear()
    assert_agrees(generate(pipe, seed=1), expected)
    assert events[:2] == ["launch", "check"]


def test_a_scheduler_that_changes_in_place_discards_the_replay(device):
    pipe, stock = tiny_pipeline().to(device), tiny_pipeline().to(device)
    optpipe.optimize(pipe, "dit_fast", strict=True)
    before = generate(pipe)
    for each in (pipe, stock):
        each.scheduler.alphas_cumprod.pow_(2)
    assert_agrees(generate(pipe), expected := generate(stock))
    with pytest.raises(AssertionError):
        assert_agrees(before, expected)


def test_many_outputs_belong_to_the_caller(device):
    def spread(x):
        return {"many": [(x * n).T for n in range(12)], "other": (x > 0, x[:, ::2])}

    model, graphs = nn.Linear(1, 1).to(device), GraphCache(Monitor(True), 2)
    watch, inputs = Watch(model, "model"), torch.randn(2, 3, 4, device=device)
    results = [graphs.run("key", watch, spread, [x]) for x in inputs]
    torch.testing.assert_close(results, list(map(spread, inputs)), rtol=0, atol=0)


def test_a_decorated_function_is_replayed_and_sees_its_closure_change(device, events, monkeypatch):
    fake_graphs.see_libraries(monkeypatch)
    offset = torch.randn(3, device=device)

    @optpipe.inference(cuda_graph=True, strict=True)
    def shifted(x):
        return (x + offset).relu()

    inputs = torch.randn(3, 2, 3, device=device)
    torch.testing.assert_close([shifted(x) for x in inputs], list((inputs + offset).relu()))
    assert (events.count("launch"), shifted.applied().stats.captures) == (3, 1)
    offset = torch.randn(3, device=device)
    torch.testing.assert_close(shifted(inputs[0]), (inputs[0] + offset).relu())
    assert shifted.applied().stats.compiles == 1
