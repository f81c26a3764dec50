"""The generic tier: what costs a build, what is checked, and what falls back."""

import logging

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn import functional

import optpipe
from optpipe.errors import StrictError
from optpipe.transforms.compile import passes
from optpipe.transforms.compile.passes.nodes import aten
from optpipe.transforms.cuda_graphs import host_bound
from tests.support import fake_graphs, zoo
from tests.support.calls import FP8_BOUND, assert_agrees, distance
from tests.support.models import randomize
from tests.support.text_to_image import tiny_flux
from tests.support.zoo_pipelines import PIPELINES

SWEEP = pytest.mark.sweep
pytestmark = pytest.mark.usefixtures("no_fused_blocks")


def generic(*more):
    return {"extends": "auto", "rules": [{"compile_blocks": {"cpu": True}}, *more]}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x, context):
        q, k, v = self.q_proj(x), self.k_proj(context), self.v_proj(context)
        return functional.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.cross, self.out = Attention(), Attention(), nn.Linear(32, 32)

    def forward(self, x, text, rows):
        x = x + 0.01 * (self.own(x, x) + self.cross(x, text))
        return x + 0.01 * self.out(x.unflatten(1, (rows, -1)).flip(1).flatten(1, 2))


class Denoiser(nn.Module):
    """A user's own class, whose blocks are told a size."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, text, timestep, rows):
        x = x + timestep
        for block in self.layers:
            x = block(x, text, rows)
        return x


def own_model(device="cpu"):
    return randomize(Denoiser(), 0).to(device)


@torch.no_grad()
def call(model, rows=3, words=5):
    draw, device = torch.Generator().manual_seed(rows), model.layers[0].out.bias.device
    x, text = (torch.randn(2, n, 32, generator=draw).to(device) for n in (rows * 4, words))
    return model(x, text, torch.full((), 0.5, device=device), rows)


@pytest.mark.parametrize(
    ("name", "dtype", "rules", "bound"),
    [
        ("QwenImage", torch.float32, [], 2e-4),
        pytest.param("Flux2Klein", torch.bfloat16, ["quantize"], FP8_BOUND, marks=SWEEP),
        pytest.param("Wan22", torch.float32, [], 2e-4, marks=SWEEP),
        pytest.param("ZImage", torch.float32, [], 2e-4, marks=SWEEP),
        pytest.param("CogView4", torch.float32, [], 2e-4, marks=SWEEP),
    ],
)
def test_real_builds_serve_other_sizes_and_then_come_from_the_cache(name, dtype, rules, bound):
    build, generate = PIPELINES[name]
    pipe = build().to("cuda" if torch.cuda.is_available() else "cpu", dtype)
    sizes = {"steps": 2}, {"steps": 2, "height": 96}
    expected = [generate(pipe, **size) for size in sizes]
    bound = max(bound, 0.003) if pipe.device.type == "cuda" else bound  # Convolutions use TF32.
    counts = []
    for _ in range(2):
        with optpipe.optimize(pipe, generic(*rules), strict=True) as applied:
            for size, result in zip(sizes, expected, strict=True):
                assert_agrees(generate(pipe, **size), result, bound)
                counts.append(applied.stats.cache_misses)
            assert applied.report.tiers["transformer"] == "generic"
    assert counts[0] == counts[1] > counts[2] == counts[3] == 0
    assert applied.stats.cache_hits >= counts[0]  # A second expert loads the first one's graph.


@pytest.mark.usefixtures("traced_only")
class TestTraced:
    def test_a_users_class_takes_one_build_for_every_size_and_says_so(self, caplog):
        model, sizes = own_model(), [(3, 5), (4, 5), (6, 9)]
        expected = [call(model, *size) for size in sizes]
        applied = optpipe.optimize(model, generic(), strict=True)
        for size, result in zip(sizes, expected, strict=True):
            assert_agrees(call(model, *size), result, 1e-6)
        assert applied.stats.cache_misses == 1
        assert len(applied.report["concat_qkv"].sites) == 6
        (said,) = (r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)
        assert "compiling model.layers.*" in said and "no earlier entry" in said

    def test_a_small_error_in_a_new_graph_falls_back_and_is_not_kept(self, monkeypatch):
        def drop_a_bias(program, *_):
            node = program.graph.find_nodes(op="call_function", target=aten.linear.default)[-1]
            node.args = node.args[:2]
            program.graph_module.recompile()
            return {}

        model = own_model()
        expected = call(model)
        with monkeypatch.context() as patched:
            patched.setattr(passes, "run_passes", drop_a_bias)
            with optpipe.optimize(model, generic()) as applied:
                assert_agrees(call(model), expected, 1e-6)
                assert "other results when it is compiled" in str(applied.stats.reasons)
            with pytest.raises(StrictError), optpipe.optimize(model, generic(), strict=True):
                call(model)
        applied = optpipe.optimize(model, generic(), strict=True)
        call(model)
        assert (applied.stats.cache_hits, applied.stats.cache_misses) == (0, 1)

    def test_a_failed_build_falls_back_and_is_not_tried_again(self, monkeypatch):
        model, builds = own_model(), []
        expected = call(model)
        broken = staticmethod(lambda *_: builds.append(1) or 1 / 0)
        monkeypatch.setattr("optpipe.transforms.compile.generic.GenericBlock.backend", broken)
        applied = optpipe.optimize(model, generic())
        for _ in range(2):
            assert_agrees(call(model), expected, 1e-6)
        assert len(builds) == 2  # For any size, and then for this one.
        assert "cannot be compiled (division by zero)" in str(applied.stats.reasons)

    def test_a_resized_lora_hides_no_block_and_uses_up_no_builds(self):
        def adapted(model, name, **ranks):
            torch.manual_seed(0)
            config = LoraConfig(r=3, target_modules=["out"], init_lora_weights=False, **ranks)
            inject_adapter_in_model(config, model, name)
            for block in model.layers:
                block.out.set_adapter(name)  # Before 0.22, peft keeps the first one active.
            return model.eval()

        resized = {f"layers.{n}.out": 2 + n for n in range(3)}
        ours, stock = (adapted(own_model(), "a", rank_pattern=resized) for _ in range(2))
        rule = {"compile_blocks": {"cpu": True, "max_builds": 3}}
        applied = optpipe.optimize(ours, {"rules": [rule]})
        assert "3 of Block" in applied.report["compile_blocks"].note
        assert torch.equal(call(ours), call(stock))
        assert "ranks differ" in next(iter(applied.stats.reasons))
        fallbacks = applied.stats.fallbacks
        assert_agrees(call(adapted(ours, "b")), call(adapted(stock, "b")))
        assert (applied.stats.cache_misses, applied.stats.fallbacks) == (1, fallbacks)

    def test_another_lora_of_the_same_shape_and_any_scale_cost_no_build(self):
        name = "QwenImageTransformer2DModel"
        ours, stock = zoo.build(name), zoo.build(name)
        applied = optpipe.optimize(ours, generic(), strict=True)
        for seed, (adapter, alpha, scale) in enumerate([("a", 4, 1), ("b", 8, 1), ("c", 2, 0.6)]):
            results = []
            for model in (ours, stock):
                torch.manual_seed(seed)
                layers = ["to_q", "to_out.0"]
                options = {"r": 4, "lora_alpha": alpha, "init_lora_weights": False}
                model.add_adapter(LoraConfig(target_modules=layers, **options), adapter)
                with torch.no_grad():
                    inputs = zoo.inputs(name) | {"attention_kwargs": {"scale": scale}}
                    results.append(model.eval()(**inputs)[0])
                model.delete_adapters(adapter)
            assert_agrees(*results)
        assert applied.stats.cache_misses == 1

    @pytest.mark.parametrize(("deleted", "changed"), [([], 4), (["rotate_as_real"], None)])
    def test_complex_rotary_positions_become_real_unless_deleted(self, deleted, changed):
        build, generate = PIPELINES["QwenImage"]
        pipe = build()
        expected = generate(pipe, steps=2)
        applied = optpipe.optimize(pipe, generic({"delete_passes": deleted}), strict=True)
        assert_agrees(generate(pipe, steps=2), expected)
        assert "compile" not in [entry.rule for entry in applied.report]
        assert ("rotate_as_real 4" in applied.report["compile_blocks"].note) == bool(changed)

    @pytest.mark.parametrize(
        ("name", "kernel"),
        [
            ("QwenImage", "gelu_fp8"),
            pytest.param("Flux2Klein", "swiglu_beside_fp8", marks=SWEEP),
            pytest.param("ZImage", "swiglu_fp8", marks=SWEEP),
        ],
    )
    def test_fp8_scaling_is_fused_and_computes_the_same(self, name, kernel, monkeypatch, tmp_path):
        build, generate = PIPELINES[name]
        pipe, fp8 = build(), {"quantize": {"modulation": "int8"}}
        with optpipe.optimize(pipe, {"rules": ["concat_qkv", fp8]}):
            expected = generate(pipe, steps=1)
        module = "optpipe.transforms.compile.passes.fuse_quantizing"
        monkeypatch.setattr(f"{module}.why_no_triton", lambda _: None)
        rule = {"compile_blocks": {"cpu": True, "dump_graph": str(tmp_path)}}
        optpipe.optimize(pipe, {"extends": "auto", "rules": [rule, fp8]}, strict=True)
        assert distance(generate(pipe, steps=1), expected) < 1e-4
        graphs = "".join(path.read_text() for path in tmp_path.glob("*.graph.txt"))
        assert f"optpipe.{kernel}" in graphs and "amax" in graphs
        assert "optpipe.quantize_rows" not in graphs

    def test_blocks_share_a_build_however_they_came_to_be_quantized(self, tmp_path):
        build, generate = PIPELINES["Wan"]
        profile = generic("quantize")
        (pipe := build()).save_pretrained(tmp_path / "stock")
        applied, expected = optpipe.optimize(pipe, profile, strict=True), generate(pipe, steps=1)
        assert applied.stats.cache_misses == 1 < len(pipe.transformer.blocks)
        optpipe.export(pipe, tmp_path / "export")
        for folder, how in (("stock", {"profile": profile, "quantize": True}), ("export", {})):
            pipe = optpipe.load(str(tmp_path / folder), device="cpu", **how)
            applied = optpipe.optimize(pipe, profile, strict=True)
            assert torch.equal(generate(pipe, steps=1), expected)
            assert (applied.stats.cache_misses, applied.stats.cache_hits) == (0, 1)

    @pytest.mark.parametrize(("most_lag", "captures"), [(1e9, 1), (-1, 0)])
    def test_a_graph_is_captured_only_if_the_gpu_waits_for_the_host(
        self, device, monkeypatch, most_lag, captures
    ):
        if device == "cpu":
            fake_graphs.see_libraries(monkeypatch)
        monkeypatch.setattr(host_bound, "_MAX_LAG", most_lag)
        build, generate = PIPELINES["Wan"]
        pipe = build().to(device)
        expected = generate(pipe, steps=3)
        applied = optpipe.optimize(pipe, generic(), strict=True)
        assert_agrees(generate(pipe, steps=3), expected)
        assert applied.stats.captures == captures
        assert ("kept busy" in applied.report["cuda_graph"].note) == (not captures)

    def test_a_forward_that_cannot_be_captured_gets_a_graph_for_each_block(
        self, device, monkeypatch
    ):
        if device == "cpu":
            fake_graphs.see_libraries(monkeypatch)
        monkeypatch.setattr(host_bound, "_MAX_LAG", 1e9)
        ours, stock = own_model(device), own_model(device)
        for model in (ours, stock):
            model.noted = nn.ModuleList([Attention().to(device).eval()])  # Custom, and no block.
        applied = optpipe.optimize(ours, generic(), strict=True)
        kept = [(call(ours, rows), call(stock, rows)) for rows in (3, 3, 3, 3, 3, 4, 3)]
        assert applied.stats.captures == 3
        assert "block by block" in applied.report["cuda_graph"].note
        for model in (ours, stock):
            model.layers[1].out.weight.data = 2 * model.layers[1].out.weight.data
            model.layers[2].out.bias.data += 1
        kept += [(call(ours), call(stock)) for _ in range(2)]
        assert applied.stats.captures == 4
        for pair in kept:
            assert_agrees(*pair, 1e-5)

    @pytest.mark.parametrize("threshold", [None, 1e9])
    def test_skipped_steps_and_graphs_compose(self, device, monkeypatch, threshold):
        if device == "cpu":
            fake_graphs.see_libraries(monkeypatch)
        monkeypatch.setattr(host_bound, "_MAX_LAG", 1e9)
        build, generate = PIPELINES["Wan"]
        rule = {"cache_steps": {"threshold": threshold, "interval": 2}}
        with optpipe.optimize(pipe := build().to(device), {"rules": [rule]}):
            expected = generate(pipe)
        applied = optpipe.optimize(pipe, generic(rule), strict=True)
        assert_agrees(generate(pipe), expected)
        assert applied.stats.captures == (len(pipe.transformer.blocks) if threshold else 1)


def test_auto_compiles_nothing_on_a_cpu_for_a_family_or_for_an_encoder():
    report = optpipe.optimize(own_model(), "auto").report
    assert "a CPU gains little" in report["compile_blocks"].note
    assert "tiers: model stock" in str(report)
    report = optpipe.optimize(tiny_flux(), generic()).report
    assert report["compile_blocks"].has_no_site
    assert report.tiers == {"transformer": "fused", "vae": "fused"}
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, batch_first=True), 2)
    assert optpipe.optimize(encoder, generic()).report["compile_blocks"].has_no_site
