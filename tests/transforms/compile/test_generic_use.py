"""What users do to a model of the generic tier after optimizing it."""

import gc
import weakref

import pytest
import torch
from diffusers import FirstBlockCacheConfig, attention_backend
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, dispatch_attention_fn
from diffusers.utils import scale_lora_layers, unscale_lora_layers
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

import optpipe
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.watch import Watch
from optpipe.transforms.compile.agreement import results_agree
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.cuda_graphs.graphs import GraphCache
from tests.support import fake_graphs
from tests.support.calls import assert_agrees, count_calls
from tests.support.models import randomize
from tests.support.zoo_pipelines import PIPELINES

GENERIC = {"extends": "auto", "rules": [{"compile_blocks": {"cpu": True}}]}
MAX_LAG = "optpipe.transforms.cuda_graphs.host_bound._MAX_LAG"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, strength):
        return x + strength * self.down(self.up(x).relu())


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, timestep):
        for block in self.layers:
            x = block(x, timestep)
        return x


def own_model(device="cpu"):
    return randomize(Denoiser(), 0).to(device)


@torch.no_grad()
def call(model, timestep=0.5):
    x = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    return model(x.to(model.layers[0].up.bias.device), timestep)


def add_lora(model, name, seed):
    torch.manual_seed(seed)
    config = LoraConfig(r=4, target_modules=["up"], init_lora_weights=False)
    inject_adapter_in_model(config, model, name).eval()


def call_with_scale(model, scale):
    """As a denoiser of diffusers does."""
    scale_lora_layers(model, scale)
    result = call(model)
    unscale_lora_layers(model, scale)
    return result


@pytest.fixture
def host_bound(device, monkeypatch):
    if device == "cpu":
        fake_graphs.see_libraries(monkeypatch)
    monkeypatch.setattr(MAX_LAG, 1e9)
    return device


@pytest.mark.usefixtures("traced_only")
class TestTraced:
    def test_loading_more_loras_and_switching_among_them_cost_no_build(self):
        ours, stock = own_model(), own_model()
        applied = optpipe.optimize(ours, GENERIC, strict=True)
        for seed, name in enumerate("abcab"):
            for model in (ours, stock):
                if seed < 3:
                    add_lora(model, name, seed)
                for block in model.layers:
                    block.up.set_adapter(name)
            assert_agrees(call(ours), call(stock))
        assert applied.stats.cache_misses == 1

    def test_a_calls_lora_scale_does_not_have_each_block_described_again(self, monkeypatch):
        ours, stock = own_model(), own_model()
        for model in (ours, stock):
            add_lora(model, "a", 0)
        optpipe.optimize(ours, GENERIC, strict=True)
        call(ours)
        described = count_calls(monkeypatch, ModelState, "__init__")
        for scale in (0.7, 0.7, 0.2):
            assert_agrees(call_with_scale(ours, scale), call_with_scale(stock, scale))
        assert not described

    def test_a_float_that_changes_costs_one_build_and_no_captures(self, host_bound):
        ours, stock = own_model(host_bound), own_model(host_bound)
        applied = optpipe.optimize(ours, GENERIC, strict=True)
        captures = []
        for timestep in [n / 20 for n in range(1, 13)] + [0.9] * 6:
            assert_agrees(call(ours, timestep), call(stock, timestep), 1e-5)
            captures.append(applied.stats.captures)
        assert applied.stats.cache_misses == 2
        assert (captures[11], captures[-1]) == (3, 6)  # Each block's, and again once it settles.

    @pytest.mark.parametrize("most_lag", [1e9, -1])
    def test_weights_that_were_replaced_are_freed(self, host_bound, monkeypatch, most_lag):
        monkeypatch.setattr(MAX_LAG, most_lag)
        optpipe.optimize(model := own_model(host_bound), GENERIC)
        for _ in range(5):
            call(model)
        layer = model.layers[1].up
        old = weakref.ref(layer.weight)
        layer.weight = nn.Parameter(layer.weight.detach().clone())
        layer.register_forward_hook(lambda *_: None)  # So that the block now runs eagerly.
        call(model)
        gc.collect()
        assert old() is None

    @pytest.mark.parametrize("is_first", [True, False])
    def test_blocks_under_the_users_torch_compile_are_left_to_it(self, host_bound, is_first):
        torch.compiler.reset()
        model, graphs = own_model(host_bound), []
        expected = call(model)

        def compile_blocks():
            for block in model.layers:
                block.compile(backend=lambda g, _: graphs.append(g) or g, fullgraph=True)

        steps = [compile_blocks, lambda: optpipe.optimize(model, GENERIC)]
        for step in steps if is_first else steps[::-1]:
            step()
        for _ in range(5):
            assert_agrees(call(model), expected)
        assert graphs

    @pytest.mark.sweep
    @pytest.mark.usefixtures("no_fused_blocks")
    def test_a_cache_of_diffusers_runs_compiled_blocks(self):
        build, generate = PIPELINES["QwenImage"]
        ours, stock = build(), build()
        applied = optpipe.optimize(ours, GENERIC, strict=True)
        for pipe in (ours, stock):
            pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=10))
        assert_agrees(generate(ours, steps=2), generate(stock, steps=2))
        assert applied.stats.cache_misses == 1

    def test_an_attention_backend_chosen_for_one_call_is_used(self, monkeypatch):
        def attend(self, x, strength):
            return x + dispatch_attention_fn(*[self.down(self.up(x))[:, :, None]] * 3)[:, :, 0]

        monkeypatch.setattr(Block, "forward", attend)
        monkeypatch.setitem(_AttentionBackendRegistry._backends, "flex", lambda query, **_: query)
        ours, stock = own_model(), own_model()
        optpipe.optimize(ours, GENERIC, strict=True)
        assert_agrees(call(ours), call(stock))
        with attention_backend("flex"):
            assert_agrees(call(ours), call(stock))

    def test_a_block_that_branches_on_a_value_falls_back_quietly(self, monkeypatch, capfd, caplog):
        monkeypatch.setattr(Block, "forward", lambda self, x, _: x + 1 if x.sum() > 0 else x - 1)
        expected = call(model := own_model())
        applied = optpipe.optimize(model, GENERIC)
        assert_agrees(call(model), expected)
        assert "cannot be traced" in str(applied.stats.reasons)
        assert "def forward" not in capfd.readouterr().err + caplog.text

    def test_a_build_that_cannot_be_loaded_falls_back(self, monkeypatch):
        expected = call(model := own_model())
        monkeypatch.setattr("optpipe.transforms.compile.wrapper.Wrapper", lambda *_: 1 / 0)
        applied = optpipe.optimize(model, GENERIC)
        assert_agrees(call(model), expected)
        assert "cannot be loaded" in str(applied.stats.reasons)


def test_a_float_that_changes_is_an_input_of_a_real_build():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, stock = own_model(device), own_model(device)
    applied = optpipe.optimize(ours, GENERIC, strict=True)
    for timestep in (0.1, 0.2, 0.3, -4.0):
        assert_agrees(call(ours, timestep), call(stock, timestep), 1e-5)
    assert applied.stats.cache_misses == 2


def test_weights_of_another_library_are_a_skip_and_no_fallback():
    class Packed(nn.Parameter):
        pass

    expected = call(model := own_model())
    for block in model.layers:
        block.up.weight = Packed(block.up.weight.detach())
    applied = optpipe.optimize(model, GENERIC, strict=True)
    assert_agrees(call(model), expected)
    assert "not plain tensors (Packed)" in applied.report["compile_blocks"].note


def test_a_graph_keeps_a_table_that_a_cache_drops(device):
    """Qwen-Image keeps its rotary tables in an `lru_cache`."""
    model, cache = nn.Linear(8, 8).to(device), [torch.ones(8, device=device)]
    graphs, watch = GraphCache(Monitor(strict=True), 2), Watch(model, "model")
    table = weakref.ref(cache[0])
    with torch.no_grad():
        graphs.call(lambda x: model(x) + cache[0], watch, (torch.ones(8, device=device),), {})
    cache.clear()
    assert table() is not None
    watch.graphs.clear()
    gc.collect()
    assert table() is None


def test_one_nan_in_a_result_is_a_difference():
    expected = torch.ones(10_000)
    assert not results_agree(expected.index_fill(0, torch.tensor(3), torch.nan), expected, 0.15)
