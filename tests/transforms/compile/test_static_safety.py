"""A static graph never reads outside a table, and a cached one is checked before it is trusted."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import optpipe
from optpipe.transforms.compile.agreement import results_agree, rounding_of
from optpipe.transforms.compile.bounds import clamp_indices
from optpipe.transforms.cuda_graphs.graphs import GraphCache
from tests.support import fake_graphs
from tests.support.models import randomize
from tests.transforms.compile.test_passes import export

FIRST_TOKEN = 0
GRAPHED = {"rules": ["compile", "cuda_graph"]}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)

    def forward(self, tokens):
        return self.table(tokens - FIRST_TOKEN)


def test_a_replay_for_a_changed_model_stays_inside_the_table(device, monkeypatch, request):
    if device == "cpu":
        request.getfixturevalue("traced_only")
        fake_graphs.see_libraries(monkeypatch)
    launches, replay = [], GraphCache._replay
    monkeypatch.setattr(GraphCache, "_replay", lambda *args: launches.append(1) or replay(*args))
    model, tokens = randomize(Shifted()).to(device), torch.tensor([1, 4], device=device)
    optpipe.optimize(model, GRAPHED, strict=True)
    assert torch.equal(model(tokens), model.table.weight[tokens])
    monkeypatch.setitem(globals(), "FIRST_TOKEN", 10**9)
    assert torch.equal(model(tokens + 10**9), model.table.weight[tokens])
    assert len(launches) == 3  # The old graph did run ahead, and its result was discarded.


def test_a_graph_with_an_unknown_lookup_waits_for_the_check(device, traced_only, monkeypatch):
    fake_graphs.see_libraries(monkeypatch)
    monkeypatch.setattr(GraphCache, "run_ahead", None)
    table = torch.randn(5, device=device)

    @optpipe.inference(cuda_graph=True, strict=True)
    def taken(tokens):
        return table.take(tokens)

    for tokens in torch.tensor([[1, 4], [0, 2]], device=device):
        assert torch.equal(taken(tokens), table[tokens])
    assert taken.applied().stats.captures == 1


LOOKUPS = {
    "embedding": lambda table, index: functional.embedding(index, table),
    "gather": lambda table, index: table.gather(0, index[:, None]),
    "scatter": lambda table, index: table.scatter(0, index[:, None], 1.0),
    "one index for two dimensions": lambda table, index: table[index, index],
    "the last dimension": lambda table, index: table.T[:, index],
    "two tables": lambda table, index: table[index] + table[:2].index_select(0, index * 0),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_flag_is_false_exactly_where_eager_raises(lookup):
    generator, rows = torch.Generator().manual_seed(0), torch.export.Dim.AUTO(min=3)
    program = export(lookup, torch.ones(4, 3), torch.tensor([0, 1]), rows=rows)
    assert clamp_indices(program) == (1, True)
    program.validate()
    module, table = program.module(), torch.randn(5, 3, generator=generator)
    for value in range(-7, 7):
        result, in_range = module([table, index := torch.tensor([1, value])])
        if in_range:
            assert torch.equal(result, lookup(table, index))
        else:
            with pytest.raises((IndexError, RuntimeError)):
                lookup(table, index)


class Scaled(nn.Linear):
    """Reads a file, which no key covers."""

    def forward(self, x):
        return super().forward(x) * float(self.file.read_text())


@pytest.mark.parametrize(
    ("batch", "rule"), [(1, "compile"), (3, {"compile": {"blocks": True}}), (3, "compile")], ids=str
)
def test_a_cached_graph_with_stale_outside_state_is_rebuilt(
    traced_only, tmp_path, caplog, batch, rule
):
    profile = {"rules": [rule, "cache_static_model"], "shapes": {"batch": [1, 8]}}
    stock, x = randomize(nn.Sequential(Scaled(3, 3), Scaled(3, 3))), torch.ones(batch, 3)
    stock[0].file = stock[1].file = file = tmp_path / "scale.txt"
    for scale, compiles in [("2", 1), ("2.002", 1), ("2.002", 0)]:
        file.write_text(scale)
        applied = optpipe.optimize(stock, profile, strict=True)
        actual, stats = stock(x), applied.stats
        applied.undo()
        torch.testing.assert_close(actual, stock(x))
        assert (stats.compiles, stats.cache_hits) == (compiles, 1 - compiles)
    assert caplog.text.count("no longer gives the model's result") == 1


def test_rounding_follows_the_coarsest_type_and_not_the_results():
    def through_bfloat16(x):
        return x.bfloat16().sin().float()

    x = torch.linspace(0, 3, 50)
    for function, agrees in (through_bfloat16, True), (torch.sin, False):
        rounding = rounding_of(export(lambda x, f=function: f(x), x).graph)
        assert results_agree(through_bfloat16(x), x.sin(), rounding) == agrees
