"""The quantize rule: what it touches, what it saves, and what users may do afterwards."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from accelerate import cpu_offload
from diffusers import DiTPipeline
from diffusers.hooks import apply_group_offloading
from torch import nn

import optpipe
from optpipe.errors import InputError, ProfileError, RewriteError
from optpipe.families import quantizable, quantized
from optpipe.families.quantized import QuantizedLinear
from optpipe.profile import load_profile
from optpipe.rules import Fidelity
from optpipe.rules.cuda_graph import CudaGraph
from optpipe.runs import benchmark, execute
from tests import fake_graphs
from tests.calls import FP8_BOUND, assert_agrees, denoise, distance, generate
from tests.cli_harness import cli_fixture  # noqa: F401
from tests.conftest import needs_fp8
from tests.models import randomize, tiny_large_dit, tiny_pipeline, tiny_transformer
from tests.test_contract import count_calls
from tests.test_docs import ROOT
from tests.test_live_changes import add_adapter, on_adapters, remove_adapters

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
    assert "left wide: 4 in embedders, 2 in modulation, 2 outside the repeated blocks" in entry.note
    assert ("emulated" in entry.note) == (device == "cpu")
    modules = pipe.transformer.named_modules(prefix="transformer")
    assert [path for path, module in modules if isinstance(module, QuantizedLinear)] == paths
    assert pipe.dtype == pipe.transformer.dtype == torch.float32


def test_a_layer_rounds_its_weight_by_channel_and_its_input_by_row(device, monkeypatch):
    def rounded(x, order):
        unit = x.norm(order, -1, True).clamp_min(1e-30) / 448
        return (x / unit).to(torch.float8_e4m3fn).float().double() * unit

    monkeypatch.setattr(quantized, "CHUNK_ELEMENTS", 5 * 64)
    layer = randomize(nn.Linear(64, 32, bias=False)).to(device).requires_grad_(False)
    x = torch.randn(6, 64, generator=torch.manual_seed(0)).to(device)
    layer.weight[1], x[1] = 0, 0
    layer.weight[2] *= 1e-6
    x[2] *= 1e-6
    expected, wide = rounded(x, torch.inf) @ rounded(layer.weight, 2).t(), layer(x)
    optpipe.optimize(layer, EVERY_LAYER)
    actual = layer(x)
    for part in (slice(None), 2, (slice(None), 2)):
        assert distance(actual[part], expected[part]) < 5e-3 < distance(wide[part], expected[part])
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


def test_a_block_is_four_products_and_one_separate_quantization(triton_device, monkeypatch):
    model = tiny_transformer(num_layers=1).to(triton_device)
    expected = denoise(model)
    optpipe.optimize(model, {"rules": ["quantize", "concat_qkv", "fuse_kernels"]}, strict=True)
    products = count_calls(monkeypatch, optpipe.kernels.scaled_linear, "_dispatch")
    separate = count_calls(monkeypatch, quantized, "quantize_rows")
    launches = count_calls(monkeypatch, optpipe.kernels.quantize_rows, "launch")
    assert_agrees(denoise(model), expected, FP8_BOUND)
    assert [len(call[2]) for call in products] == [144, 48, 192, 48]
    assert (len(separate), len(launches)) == (1, 2)


def test_large_dit_runs_the_same_way(triton_device, monkeypatch):
    pipe = tiny_large_dit(num_layers=1).to(triton_device)
    expected = denoise(pipe.transformer)
    profile = {"extends": "large_dit_turbo", "rules": [{"cuda_graph": {"enabled": False}}]}
    entry = optpipe.optimize(pipe, profile, strict=True).report["quantize"]
    assert len(entry.sites) == 7
    products = count_calls(monkeypatch, optpipe.kernels.scaled_linear, "_dispatch")
    separate = count_calls(monkeypatch, quantized, "quantize_rows")
    launches = count_calls(monkeypatch, optpipe.kernels.quantize_rows, "launch")
    assert_agrees(denoise(pipe.transformer), expected, FP8_BOUND)
    assert [len(call[2]) for call in products] == [144, 48, 160, 48]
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
def test_half_of_a_feed_forward_may_stay_wide(device, pattern):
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


def test_a_card_without_fp8_is_skipped(monkeypatch):
    pipe = tiny_pipeline()
    ask = quantizable.why_no_fp8
    monkeypatch.setattr(quantizable, "why_no_fp8", lambda _: ask(torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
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
        named_so = path.stem.endswith(("turbo", "int8"))
        assert lossy[path.stem] == named_so == ("lossy" in profile.description)
    assert lossy["dit_turbo"] and lossy["large_dit_turbo"]


@pytest.mark.parametrize("keep", [True, False])
def test_the_wide_weights_leave_the_device(device, keep):
    model = tiny_transformer().to(device)
    before = bytes_held(model)
    weight = model.transformer_blocks[0].ff.net[2].weight
    optpipe.optimize(model, turbo(exclude=[]), keep_originals=keep)
    weights, channels = 2 * 12 * 48 * 48, 2 * 9 * 48
    assert bytes_held(model) == before - 3 * weights + 4 * channels
    assert (weight.is_cpu and weight.shape == (48, 192)) if keep else weight.numel() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("keep", [True, False])
def test_quantizing_needs_little_more_than_the_model(keep):
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(4096, 8192, dtype=torch.float16) for _ in range(32)))
    gc.collect()
    size, before = bytes_held(model), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optpipe.optimize(model, EVERY_LAYER, keep_originals=keep)
    assert torch.cuda.max_memory_allocated() - before < 0.1 * size
    assert before - torch.cuda.memory_allocated() > 0.49 * size


@pytest.mark.gpu
def test_moving_to_the_host_leaves_no_codes_on_the_card():
    model = tiny_transformer().cuda()
    optpipe.optimize(model, "dit_turbo")
    denoise(model)
    codes = model.transformer_blocks[0].ff.net[2].codes
    model.cpu()
    assert codes.is_cpu


def test_inference_mode_in_any_step(device):
    model = tiny_transformer().to(device)
    expected, state = denoise(model), tiny_transformer().state_dict()
    with torch.inference_mode():
        applied = optpipe.optimize(model, "dit_turbo")
        inside = denoise(model)
    model.to(device).load_state_dict(state)
    assert torch.equal(denoise(model), inside)
    with torch.inference_mode():
        applied.undo()
    assert torch.equal(denoise(model), expected)
    assert not any(parameter.is_inference() for parameter in model.parameters())


def test_torch_compile_traces_a_quantized_model(device):
    model = tiny_transformer(num_layers=1).to(device)
    optpipe.optimize(model, "dit_turbo")
    traced = torch.compile(model, backend="eager", fullgraph=True)
    assert_agrees(denoise(traced), denoise(model), FP8_BOUND)


def test_without_originals_undoing_replacing_and_saving_are_refused(device, tmp_path):
    pipe, kept = tiny_pipeline().to(device), tiny_pipeline().to(device)
    optpipe.optimize(kept, "dit_turbo")
    applied = optpipe.optimize(pipe, "dit_turbo", keep_originals=False)
    assert not applied.can_undo
    assert optpipe.optimize(pipe, "dit_turbo", keep_originals=False) is applied
    for action in (
        applied.undo,
        lambda: optpipe.optimize(pipe, "dit_fast"),
        lambda: pipe.save_pretrained(tmp_path),
        lambda: torch.save(pipe.transformer.state_dict(), tmp_path / "state.pt"),
        lambda: tiny_transformer().load_state_dict(pipe.transformer.state_dict()),
    ):
        with pytest.raises((InputError, RuntimeError), match="keep_originals=False"):
            action()
    with pytest.raises(ZeroDivisionError), applied:
        raise ZeroDivisionError
    assert torch.equal(generate(pipe), generate(kept))


def test_a_later_rule_that_fails_costs_no_weights(device, monkeypatch):
    pipe = tiny_pipeline().to(device)
    expected = generate(pipe)
    monkeypatch.setattr(CudaGraph, "rewrite", lambda *_: 1 / 0)
    for keep in (True, False):
        with pytest.raises(RewriteError, match="rolled back"):
            optpipe.optimize(pipe, "dit_turbo", keep_originals=keep)
        assert torch.equal(generate(pipe), expected)


def test_saving_writes_the_original_weights(device, tmp_path):
    pipe = tiny_pipeline().to(device)
    optpipe.optimize(pipe, "dit_turbo")
    pipe.save_pretrained(tmp_path)
    saved = DiTPipeline.from_pretrained(tmp_path).transformer.state_dict()
    torch.testing.assert_close(saved, tiny_transformer().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("keep", [True, False])
def test_loaded_weights_are_quantized(device, keep, assign):
    model, other = tiny_transformer().to(device), tiny_transformer(1).to(device)
    state, stock_output = copy.deepcopy(other.state_dict()), denoise(other)
    optpipe.optimize(other, "dit_turbo")
    applied = optpipe.optimize(model, "dit_turbo", keep_originals=keep)
    denoise(model)
    model.load_state_dict(state, assign=assign)
    assert torch.equal(denoise(model), denoise(other))
    assert applied.stats.captures == 1 + assign
    if keep:
        applied.undo()
        assert torch.equal(denoise(model), stock_output)


def test_loading_reports_missing_and_misshapen_weights():
    layer = nn.Linear(16, 16)
    optpipe.optimize(layer, EVERY_LAYER)
    assert layer.load_state_dict({"codes": layer.codes}, strict=False) == (
        ["bias", "weight"],
        ["codes"],
    )
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict(nn.Linear(32, 16).state_dict())


def test_a_cast_keeps_the_codes_and_undo_gives_the_cast_weights(device):
    model, stock = tiny_transformer(), tiny_transformer().to(device, torch.float16)
    applied = optpipe.optimize(model, "dit_turbo")  # On the CPU, wherever it then goes.
    layer = model.transformer_blocks[0].attn1.to_k
    codes, scales = layer.codes.float(), layer.scales.clone()
    model.to(device, torch.float16)
    assert_agrees(denoise(model), denoise(stock), FP8_BOUND)
    assert torch.equal(layer.codes.float().cpu(), codes) and torch.equal(layer.scales.cpu(), scales)
    assert layer.codes.element_size() == 1 and layer.codes.device.type == device
    applied.undo()
    assert torch.equal(denoise(model), denoise(stock))


def test_codes_that_moved_are_joined_again(device, monkeypatch):
    model = tiny_transformer(num_layers=1).to(device)
    optpipe.optimize(model, {"rules": ["concat_qkv", "quantize"]})
    expected = denoise(model)
    layer = model.transformer_blocks[0].attn1.to_k
    layer.codes, layer.scales = layer.codes.clone(), layer.scales.clone()
    products = count_calls(monkeypatch, optpipe.kernels.scaled_linear, "_dispatch")
    assert torch.equal(denoise(model), expected)
    assert len(products) == 4


@pytest.mark.parametrize("keep", [True, False])
def test_a_lora_runs_unfused_and_fusing_is_refused(device, keep):
    stock, early, late = (tiny_pipeline().to(device) for _ in range(3))
    adapt = add_adapter("first", ["to_v", "to_out.0", "net.0.proj", "net.2"])
    adapt(stock), adapt(early)
    assert len(optpipe.optimize(early, turbo(exclude=[])).report["quantize"].sites) == 12
    applied = optpipe.optimize(late, turbo(exclude=[]), keep_originals=keep)
    plain, expected = denoise(late.transformer), denoise(stock.transformer)
    adapt(late)
    adapter = peft.get_peft_model_state_dict(stock.transformer, adapter_name="first")
    peft.set_peft_model_state_dict(late.transformer, adapter, "first")
    assert distance(plain, expected) > 2 * FP8_BOUND
    assert_agrees(denoise(late.transformer), expected, FP8_BOUND)

    for safe in (False, True):
        with pytest.raises(InputError, match="cannot be fused"):
            on_adapters("merge", safe_merge=safe)(late)
    assert torch.equal(denoise(late.transformer), denoise(early.transformer))
    remove_adapters(late)
    assert torch.equal(denoise(late.transformer), plain)
    assert applied.stats.fallbacks == 0


def test_a_fused_lora_keeps_its_layers_wide_so_that_it_can_be_unfused():
    pipe = tiny_pipeline()
    add_adapter("first", ["net.2"])(pipe)
    on_adapters("merge")(pipe)
    assert "2 under a fused LoRA" in optpipe.optimize(pipe, "dit_turbo").report["quantize"].note


def test_the_weight_can_be_read_but_not_changed():
    layer = randomize(nn.Linear(32, 16))
    wide = layer.weight.detach().clone()
    optpipe.optimize(layer, EVERY_LAYER)
    assert distance(layer.weight, wide) < 0.04
    assert type(layer.weight.clone().mul_(2)) is torch.Tensor
    for change in (
        lambda: layer.weight.data.neg_(),
        lambda: layer.weight[0].zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: nn.init.normal_(layer.weight),
        lambda: torch.neg(wide, out=layer.weight),
        lambda: setattr(layer.weight, "data", wide),
        lambda: setattr(layer, "weight", nn.Parameter(wide)),
    ):
        with pytest.raises(InputError, match="cannot be changed in place"):
            change()


def test_hooks_see_tensors_and_the_stock_pass_stays_quantized(device):
    pipe, seen = tiny_pipeline().to(device), []
    expected = generate(pipe)
    applied = optpipe.optimize(pipe, "dit_turbo")
    layer = pipe.transformer.transformer_blocks[0].ff.net[2]
    layer.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].dtype))
    assert 1e-3 < distance(generate(pipe), expected) < FP8_BOUND
    assert seen == [torch.float32] * 3
    assert any("has a hook" in reason for reason in applied.stats.reasons)


def test_autocast_works_and_gradients_are_refused(device):
    layer, x = randomize(nn.Linear(32, 16)).to(device), torch.ones(2, 32, device=device)
    expected = layer(x).detach()
    optpipe.optimize(layer, EVERY_LAYER)
    with torch.autocast(device, torch.bfloat16):
        assert_agrees(layer(x), expected.bfloat16(), FP8_BOUND)
    with pytest.raises(InputError, match="no gradient"):
        layer(x).sum().backward()


def test_a_deep_copy_is_quantized_and_independent(device):
    model = tiny_transformer().to(device)
    expected = denoise(model)
    with optpipe.optimize(model, "dit_turbo"):
        twin = copy.deepcopy(model)
    assert torch.equal(denoise(model), expected)
    assert 1e-3 < distance(denoise(twin), expected) < FP8_BOUND


@pytest.mark.parametrize("kind", ["sequential", "group"])
@pytest.mark.parametrize("offload_first", [False, True])
def test_offloading(device, kind, offload_first):
    model = tiny_transformer()
    expected = denoise(model)
    steps = [
        lambda: optpipe.optimize(model, {"rules": ["concat_qkv", "quantize"]}),
        lambda: (
            cpu_offload(model, torch.device(device))
            if kind == "sequential"
            else apply_group_offloading(model, torch.device(device), offload_type="leaf_level")
        ),
    ]
    for step in steps[::-1] if offload_first else steps:
        step()
    assert any(isinstance(module, QuantizedLinear) for module in model.modules()) != offload_first
    for _ in range(2):
        assert_agrees(denoise(model, device=device).cpu(), expected, FP8_BOUND)


def test_it_compiles(device, monkeypatch, tmp_path):
    model, other = (tiny_transformer(seed, num_layers=1).to(device) for seed in (0, 1))
    expected, expected_other = denoise(model), denoise(other)
    fake_graphs.see_libraries(monkeypatch)
    profile = {"extends": "dit_turbo", "rules": [{"compile": {"dump_graph": str(tmp_path)}}]}
    applied = optpipe.optimize(model, profile, strict=True, keep_originals=False)
    assert_agrees(denoise(model), expected, FP8_BOUND)
    graph = next(tmp_path.glob("*.graph.txt")).read_text()
    assert graph.count("= torch.ops.optpipe.scaled_linear") == 3  # to_out stays wide.
    model.load_state_dict(other.state_dict())
    assert_agrees(denoise(model), expected_other, FP8_BOUND)
    assert applied.stats.captures == 1


def test_a_benchmark_times_stock_on_a_fresh_model_after_freeing_the_other(cli, monkeypatch):
    loaded, load, measure_rivals = [], execute.load, benchmark.measure_rivals

    def watched_load(*args, **kwargs):
        assert not any(reference() for reference in loaded)
        pipe = load(*args, **kwargs)
        loaded.append(weakref.ref(pipe.transformer))
        return pipe

    def watched_rivals(caller, *rest):
        assert not any(isinstance(m, QuantizedLinear) for m in caller.pipe.transformer.modules())
        return measure_rivals(caller, *rest)

    monkeypatch.setattr(execute, "load", watched_load)
    monkeypatch.setattr(benchmark, "measure_rivals", watched_rivals)
    flags = "--profile", "dit_turbo", "--benchmark", "--repeats", 1, "--json", "--device", "auto"
    sides = cli.run(*flags).json["benchmark"]
    assert len(loaded) == 2
    assert 20 < sides["optimized"]["psnr"] < 60


def test_the_demo_passes_its_tolerance_and_a_wrong_scale_fails_it(cli, monkeypatch):
    flags = "--profile", "dit_turbo", "--model", "demo", "--steps", 10
    cli.run(*flags)
    cli("diff")
    right = quantized.scaled_linear
    monkeypatch.setattr(
        quantized,
        "scaled_linear",
        lambda x, s, w, scales, *rest: right(x, s, w, scales * 2, *rest),
    )
    cli.run(*flags)
    cli("diff", status=1)
