"""The quantize rule: what it touches, and what it saves."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import optpipe
from optpipe.errors import ProfileError
from optpipe.profile import load_profile
from optpipe.rules import Fidelity
from optpipe.runs import execute, subject
from optpipe.transforms.quantize import fp8, layers
from optpipe.transforms.quantize.layers import QuantizedLinear
from tests.conftest import needs_fp8
from tests.support import ROOT, fake_graphs
from tests.support.calls import FP8_BOUND, assert_agrees, count_calls, denoise, distance, generate
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.models import randomize, tiny_large_dit, tiny_pipeline, tiny_transformer

pytestmark = needs_fp8
IN_A_BLOCK = [
    "attn1.to_q",
    "attn1.to_k",
    "attn1.to_v",
    "attn1.to_out.0",
    "ff.net.0.proj",
    "ff.net.2",
]
EVERY_LAYER = {"rules": [{"quantize": {"exclude_sensitive": False}}]}


def turbo(**options):
    return {"extends": "dit_turbo", "rules": [{"quantize": options}]}


def bytes_held(model):
    storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_the_blocks_are_quantized_and_the_rest_is_reported(device):
    pipe = tiny_pipeline().to(device)
    entry = optpipe.optimize(pipe, turbo(exclude=[])).report["quantize"]
    paths = [f"transformer.transformer_blocks.{n}.{name}" for n in (0, 1) for name in IN_A_BLOCK]
    assert (entry.fidelity, list(entry.sites)) == ("lossy", paths)
    assert (
        "left unquantized: 4 in embedders, 2 in modulation, 2 outside the repeated blocks"
        in entry.note
    )
    assert ("emulated" in entry.note) == (device == "cpu")
    modules = pipe.transformer.named_modules(prefix="transformer")
    assert [path for path, module in modules if isinstance(module, QuantizedLinear)] == paths
    assert pipe.dtype == pipe.transformer.dtype == torch.float32


def test_a_layer_rounds_its_weight_by_channel_and_its_input_by_row(device, monkeypatch):
    def rounded(x, order):
        unit = x.norm(order, -1, True).clamp_min(1e-30) / 448
        return (x / unit).to(torch.float8_e4m3fn).float().double() * unit

    monkeypatch.setattr(layers, "CHUNK_ELEMENTS", 5 * 64)
    layer = randomize(nn.Linear(64, 32, bias=False)).to(device).requires_grad_(False)
    x = torch.randn(6, 64, generator=torch.manual_seed(0)).to(device)
    layer.weight[1], x[1] = 0, 0
    layer.weight[2] *= 1e-6
    x[2] *= 1e-6
    expected, unquantized = rounded(x, torch.inf) @ rounded(layer.weight, 2).t(), layer(x)
    optpipe.optimize(layer, EVERY_LAYER)
    actual = layer(x)
    for part in (slice(None), 2, (slice(None), 2)):
        assert (
            distance(actual[part], expected[part])
            < 5e-3
            < distance(unquantized[part], expected[part])
        )
    assert not actual[1].any() and not actual[:, 1].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "config", [{}, {"attention_bias": False, "activation_fn": "geglu"}], ids=str
)
def test_16_bit_models(device, dtype, config):
    model = tiny_transformer(**config).to(device, dtype)
    expected = denoise(model)
    optpipe.optimize(model, "dit_turbo", strict=True)
    assert_agrees(denoise(model), expected, FP8_BOUND)


def test_a_block_is_four_matmuls_and_one_separate_quantization(triton_device, monkeypatch):
    model = tiny_transformer(num_layers=1).to(triton_device)
    expected = denoise(model)
    optpipe.optimize(model, {"rules": ["quantize", "concat_qkv", "fuse_kernels"]}, strict=True)
    matmuls = count_calls(monkeypatch, optpipe.kernels.quant.scaled_linear, "_dispatch")
    separate = count_calls(monkeypatch, fp8, "quantize_rows")
    launches = count_calls(monkeypatch, optpipe.kernels.quant.quantize_rows, "launch")
    assert_agrees(denoise(model), expected, FP8_BOUND)
    assert [len(call[2]) for call in matmuls] == [144, 48, 192, 48]
    assert (len(separate), len(launches)) == (1, 2)


def test_large_dit_runs_the_same_way(triton_device, monkeypatch):
    pipe = tiny_large_dit(num_layers=1).to(triton_device)
    expected = denoise(pipe.transformer)
    profile = {"extends": "large_dit_turbo", "rules": [{"cuda_graph": {"enabled": False}}]}
    entry = optpipe.optimize(pipe, profile, strict=True).report["quantize"]
    assert len(entry.sites) == 7
    matmuls = count_calls(monkeypatch, optpipe.kernels.quant.scaled_linear, "_dispatch")
    separate = count_calls(monkeypatch, fp8, "quantize_rows")
    launches = count_calls(monkeypatch, optpipe.kernels.quant.quantize_rows, "launch")
    assert_agrees(denoise(pipe.transformer), expected, FP8_BOUND)
    assert [len(call[2]) for call in matmuls] == [144, 48, 160, 48]
    assert (len(separate), len(launches)) == (1, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_large_dit_generates_and_is_undone(device, dtype):
    pipe = tiny_large_dit().to(device, dtype)
    expected = generate(pipe)
    with optpipe.optimize(pipe, "large_dit_turbo", strict=True) as applied:
        assert_agrees(generate(pipe), expected, FP8_BOUND)
        assert "whole loop" in applied.report["cuda_graph"].note
    assert torch.equal(generate(pipe), expected)


def test_dits_profile_serves_large_dit_too(device):
    report = optpipe.optimize(tiny_large_dit().to(device), "dit_turbo").report
    assert len(report["quantize"].sites) == 2 * 6


def test_exclusions(device):
    pipe = tiny_pipeline().to(device)
    expected = generate(pipe)
    applied = optpipe.optimize(pipe, turbo(exclude=[r"blocks\.0\.ff", r"1\.attn1\.to_v$"]))
    entry = applied.report["quantize"]
    assert len(entry.sites) == 7
    assert r"2 matching 'blocks\.0\.ff'" in entry.note and "2 joined with those" in entry.note
    assert_agrees(generate(pipe), expected, FP8_BOUND)


@pytest.mark.parametrize("pattern", [r"net\.0", r"net\.2"])
def test_half_of_a_feed_forward_may_stay_unquantized(device, pattern):
    model = tiny_transformer().to(device)
    expected = denoise(model)
    optpipe.optimize(model, turbo(exclude=[pattern]), strict=True)
    assert_agrees(denoise(model), expected, FP8_BOUND)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["to_z"]}, "'to_z' matches no linear layer.*attn1.to_q"),
        ({"exclude": [".*"]}, "matches every linear layer"),
        ({"exclude": ["to_q("]}, "invalid"),
        ({"components": ["transfromer"]}, "Did you mean 'transformer'"),
        ({"format": "fp4"}, "must be fp8"),
    ],
)
def test_bad_options_change_nothing(options, message):
    pipe = tiny_pipeline()
    with pytest.raises(ProfileError, match=message):
        optpipe.optimize(pipe, turbo(**options), keep_originals=False)
    assert torch.equal(generate(pipe), generate(tiny_pipeline()))


def test_layers_that_cannot_be_quantized_are_left(device):
    sizes = [(32, 32), (32, 32), (32, 17), (17, 32), (32, 32)]
    model = randomize(nn.Sequential(*(nn.Linear(*size) for size in sizes))).to(device)
    model[1].weight = model[0].weight
    entry = optpipe.optimize(model, EVERY_LAYER).report["quantize"]
    assert entry.sites == ("model.4",)
    assert "2 tied, 2 not a multiple of 16 in width" in entry.note


def test_a_gpu_without_fp8_is_skipped(monkeypatch):
    pipe = tiny_pipeline()
    ask = fp8.why_no_fp8
    monkeypatch.setattr(fp8, "matmul_for", fp8.matmul_for.__wrapped__)
    monkeypatch.setattr(fp8, "why_no_fp8", lambda _: ask(torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    monkeypatch.setattr("optpipe.kernels.quant.fp8_rows.capability", lambda _: (8, 0))
    applied = optpipe.optimize(pipe, "dit_turbo", keep_originals=False)
    assert applied.report["quantize"].status == "skipped"
    assert "8.9 or newer, and this is A100" in applied.report["quantize"].note
    assert applied.can_undo
    assert_agrees(generate(pipe), generate(tiny_pipeline()))


def test_only_profiles_that_say_so_are_lossy():
    lossy = {}
    for path in ROOT.glob("profiles/*.yaml"):
        profile = load_profile(path)
        lossy[path.stem] = any(rule.fidelity is Fidelity.LOSSY for rule in profile.rules)
        named_so = path.stem.endswith(("turbo", "int8", "int4"))
        assert lossy[path.stem] == named_so == ("lossy" in profile.description)
    assert lossy["dit_turbo"] and lossy["large_dit_turbo"]


@pytest.mark.parametrize("keep", [True, False])
def test_the_unquantized_weights_leave_the_device(device, keep):
    model = tiny_transformer().to(device)
    before = bytes_held(model)
    weight = model.transformer_blocks[0].ff.net[2].weight
    optpipe.optimize(model, turbo(exclude=[]), keep_originals=keep)
    weights, channels = 2 * 12 * 48 * 48, 2 * 9 * 48
    assert bytes_held(model) == before - 3 * weights + 4 * channels
    assert weight.numel() == 0
    if keep:
        assert model.state_dict()["transformer_blocks.0.ff.net.2.weight"].is_cpu


@pytest.mark.gpu
@pytest.mark.parametrize("keep", [True, False])
def test_quantizing_needs_little_more_than_the_model(keep):
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(4096, 8192, dtype=torch.float16) for _ in range(32)))
    optpipe.optimize(copy.deepcopy(model[:1]), EVERY_LAYER)  # cuBLAS keeps its first workspace.
    gc.collect()
    size, before = bytes_held(model), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optpipe.optimize(model, EVERY_LAYER, keep_originals=keep)
    assert torch.cuda.max_memory_allocated() - before < 0.1 * size
    assert before - torch.cuda.memory_allocated() > 0.49 * size


@pytest.mark.gpu
def test_moving_to_the_host_leaves_no_weights_on_the_gpu():
    model = tiny_transformer().cuda()
    optpipe.optimize(model, "dit_turbo")
    denoise(model)
    weight_q = model.transformer_blocks[0].ff.net[2].weight_q
    model.cpu()
    assert weight_q.is_cpu


def test_it_compiles(device, monkeypatch, tmp_path):
    model, other = (tiny_transformer(seed, num_layers=1).to(device) for seed in (0, 1))
    expected, expected_other = denoise(model), denoise(other)
    fake_graphs.see_libraries(monkeypatch)
    profile = {"extends": "dit_turbo", "rules": [{"compile": {"dump_graph": str(tmp_path)}}]}
    applied = optpipe.optimize(model, profile, strict=True, keep_originals=False)
    assert_agrees(denoise(model), expected, FP8_BOUND)
    graph = next(tmp_path.glob("*.graph.txt")).read_text()
    assert graph.count("= torch.ops.optpipe.scaled_linear") == 3  # to_out stays unquantized.
    model.load_state_dict(other.state_dict())
    assert_agrees(denoise(model), expected_other, FP8_BOUND)
    assert applied.stats.captures == 1


def test_a_benchmark_times_stock_on_a_fresh_model_after_freeing_the_other(cli, monkeypatch):
    loaded, load, measure, quantized = [], subject.load_source, execute.measure, []

    def watched_load(*args, **kwargs):
        assert not any(reference() for reference in loaded)
        pipe = load(*args, **kwargs)
        loaded.append(weakref.ref(pipe.transformer))
        return pipe

    def watched_measure(caller, *rest):
        modules = caller.pipe.transformer.modules()
        quantized.append(any(isinstance(module, QuantizedLinear) for module in modules))
        return measure(caller, *rest)

    monkeypatch.setattr(subject, "load_source", watched_load)
    monkeypatch.setattr(execute, "measure", watched_measure)
    flags = "--profile", "dit_turbo", "--benchmark", "--repeats", 1, "--json", "--device", "auto"
    sides = cli.run(*flags).json["benchmark"]
    assert (len(loaded), quantized) == (2, [True, False])
    assert 20 < sides["optimized"]["psnr"] < 60


def test_the_demo_passes_its_tolerance_and_a_wrong_scale_fails_it(cli, monkeypatch):
    flags = "--profile", "dit_turbo", "--model", "demo", "--steps", 10
    cli.run(*flags)
    cli("diff")
    right = fp8.scaled_linear
    monkeypatch.setattr(
        fp8,
        "scaled_linear",
        lambda x, w, scales, bias: right(x, w, scales * 2, bias),
    )
    cli.run(*flags)
    cli("diff", status=1)
