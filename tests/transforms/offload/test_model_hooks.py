"""Under diffusers' own model offloading, a pipeline keeps every rule but the graphs."""

import accelerate
import pytest
import torch

import optpipe
from optpipe.transforms.join_linears import JoinedLayers
from tests.conftest import needs_fp8
from tests.matrix import FAMILIES
from tests.support.calls import assert_agrees, count_calls
from tests.transforms.compile.test_generic_use import GENERIC, own_model

NO_GRAPHS = {"extends": "turbo", "rules": [{"cuda_graph": {"enabled": False}}]}


@needs_fp8
@pytest.mark.parametrize("name", ["FLUX", "DiT", "Qwen-Image"])
def test_every_rule_but_the_graphs(device, name, monkeypatch):
    build, call = FAMILIES[name]
    resident, pipe = build().to(device), build()
    report, expected = optpipe.optimize(resident, NO_GRAPHS).report, call(resident, steps=6)

    pipe.enable_model_cpu_offload(device=device)
    applied = optpipe.optimize(pipe, "turbo", strict=True)
    assert all(applied.report[entry.rule].sites == entry.sites for entry in report)
    assert "transformer is offloaded" in applied.report["cuda_graph"].note
    joins = count_calls(monkeypatch, JoinedLayers, "join")
    for _ in range(2):
        assert torch.equal(call(pipe, steps=6), expected)
        assert all(weight.is_cpu for weight in pipe.transformer.parameters())
    assert joins


@torch.no_grad()
def test_blocks_are_compiled_once(device, traced_only):
    model, x = own_model(), torch.ones(3, 8, device=device)
    expected = own_model(device)(x, 0.5)
    _, hook = accelerate.cpu_offload_with_hook(model, torch.device(device))
    applied = optpipe.optimize(model, GENERIC, strict=True)
    for _ in range(2):
        assert_agrees(model(x, 0.5), expected)
        hook.offload()
    assert applied.stats.cache_misses == 1


def test_undo_leaves_the_hooks_round_a_stock_model(device):
    build, call = FAMILIES["FLUX"]
    pipe = build()
    pipe.enable_model_cpu_offload(device=device)
    expected = call(pipe, steps=1)
    with optpipe.optimize(pipe, {"extends": "auto", "rules": [{"quantize": {"format": "int8"}}]}):
        assert not torch.equal(call(pipe, steps=1), expected)
    assert torch.equal(call(pipe, steps=1), expected)
    assert hasattr(pipe.transformer, "_hf_hook")
