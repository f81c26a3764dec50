"""CUDA as PyTorch's Windows builds have it: no Triton, and no row-wise fp8 matmul."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

import optpipe
from optpipe.kernels import autotune, dispatch
from optpipe.kernels.quant import fp8_rows, scaled_linear
from optpipe.transforms.quantize import fp8
from tests.conftest import needs_fp8
from tests.matrix import FAMILIES
from tests.support.calls import FP8_BOUND, assert_agrees, denoise, distance
from tests.support.models import tiny_pipeline, tiny_transformer

FP8 = {"extends": "auto", "rules": ["quantize"]}
SCALED_MM = torch._scaled_mm


def tensorwise_only(a, b, scale_a, scale_b, *rest, **options):
    if scale_a.numel() * scale_b.numel() > 1:
        raise RuntimeError("Rowwise scaling is not currently supported on your device")
    return SCALED_MM(a, b, scale_a, scale_b, *rest, **options)


def not_built(*_, **__):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


@pytest.fixture
def use_scaled_mm(monkeypatch):
    """Puts a function in the place of PyTorch's, and lets a CPU pass for a GPU with fp8."""

    def install(function):
        for module in (scaled_linear, fp8):
            monkeypatch.setattr(module, "has_fp8", lambda _: True)
        monkeypatch.setattr(torch, "_scaled_mm", function)
        scaled_linear.matmul_for.cache_clear()

    yield install
    scaled_linear.matmul_for.cache_clear()


@needs_fp8
@pytest.mark.parametrize("family", ["DiT", "FLUX", "Llama"])
def test_fp8_without_a_rowwise_matmul(device, use_scaled_mm, family):
    build, call = FAMILIES[family]
    expected, subject = call(build().to(device)), build().to(device)
    use_scaled_mm(tensorwise_only)
    applied = optpipe.optimize(subject, FP8)
    assert "no row-wise fp8 matmul" in applied.report["quantize"].note
    assert 1e-3 < distance(call(subject), expected) < 1.5 * FP8_BOUND


@needs_fp8
def test_joined_16_bit_projections_without_a_rowwise_matmul(device, use_scaled_mm):
    use_scaled_mm(tensorwise_only)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator).to(device) for shape in [(2, 5, 32), (48, 32), [48]]
    )
    rows = fp8_rows.Fp8Rows(*fp8_rows.quantize(x), torch.float16)
    out = x.new_zeros(2, 7, 48, dtype=torch.float16)
    scaled_linear.scaled_linear_into(out[:, 2:], rows, *fp8_rows.quantize(weight), bias.half())
    assert distance(out[:, 2:], torch.nn.functional.linear(x, weight, bias)) < FP8_BOUND
    assert not out[:, :2].any()


@needs_fp8
def test_a_shape_that_cublas_refuses_takes_another_matmul(device, use_scaled_mm):
    def not_for_few_rows(a, b, scale_a, *rest, **options):
        return (not_built if scale_a.numel() == 6 else SCALED_MM)(a, b, scale_a, *rest, **options)

    use_scaled_mm(not_for_few_rows)
    x, weight = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0)).to(device)
    rows = fp8_rows.Fp8Rows(*fp8_rows.quantize(x[:6]), torch.bfloat16)
    operands = rows, *fp8_rows.quantize(weight), None
    with mock.patch.object(scaled_linear, "matmul_for", lambda _: scaled_linear.rowwise_matmul):
        assert distance(scaled_linear.scaled_linear(*operands), x[:6] @ weight.t()) < FP8_BOUND


def test_a_gpu_with_no_fp8_matmul_at_all_is_skipped(use_scaled_mm, monkeypatch):
    use_scaled_mm(not_built)
    ask = fp8.why_no_fp8
    monkeypatch.setattr(fp8, "why_no_fp8", lambda _: ask(torch.device("meta")))
    entry = optpipe.optimize(tiny_pipeline(), "dit_turbo").report["quantize"]
    assert entry.status == "skipped" and "use format: int8" in entry.note


def test_the_autotuner_needs_no_triton(monkeypatch):
    """It also chooses between two uses of cuBLAS."""
    monkeypatch.setattr(autotune, "triton", None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(autotune, "_cold_copies", lambda weights: [weights])
    monkeypatch.setattr(autotune, "time_on_device", lambda run: run())
    autotuner = autotune.Autotuner("a site", 64, {"whole": lambda _: 2, "in halves": lambda _: 1})
    assert autotuner.recall_or_measure(None) == "in halves"


@pytest.mark.parametrize("family", ["DiT", "FLUX", "SD, SDXL", "Llama"])
def test_without_triton(device, monkeypatch, family):
    for module in (dispatch, autotune):
        monkeypatch.setattr(module, "triton", None)
    check_family(device, family)


def check_family(device, family):
    build, call = FAMILIES[family]
    subject = build().to(device)
    expected = call(subject)
    int8 = {"extends": "auto", "rules": [{"quantize": {"format": "int8"}}]}
    for profile, bound in (("auto", 2e-4), (int8, FP8_BOUND), (FP8, 2 * FP8_BOUND)):
        applied = optpipe.optimize(subject, profile)
        assert (error := distance(call(subject), expected)) < bound, (family, profile, error)
        assert all("Triton is not installed" in reason for reason in applied.stats.reasons)


def check_gpu_without_triton():
    torch.backends.cudnn.allow_tf32 = False
    for family in FAMILIES:
        check_family("cuda", family)
    # 16 bits and a deep feed-forward bring in the autotuner.
    model = tiny_transformer(num_attention_heads=4, attention_head_dim=64).to("cuda", torch.float16)
    expected = denoise(model)
    optpipe.optimize(model, "dit_fast", strict=True)
    assert_agrees(denoise(model), expected, 1e-2)
    assert autotune._built


@pytest.mark.gpu
def test_a_gpu_in_a_process_that_cannot_import_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "from tests.test_windows import check_gpu_without_triton as check; check()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_gpu_captures_fp8_without_a_rowwise_matmul(use_scaled_mm, dtype):
    assert scaled_linear.matmul_for(torch.device("cuda", 0)) is scaled_linear.rowwise_matmul
    model = tiny_transformer(num_attention_heads=4, attention_head_dim=64).to("cuda", dtype)
    expected = denoise(model)
    use_scaled_mm(tensorwise_only)
    applied = optpipe.optimize(model, "dit_turbo", strict=True)
    for _ in range(2):
        assert_agrees(denoise(model), expected, FP8_BOUND)
    assert applied.stats.captures == 1
