"""The fp8 kernels and matmul against PyTorch in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from optpipe.kernels import adaptive_norm
from optpipe.kernels.quant import fp8_rows, quantize_rows, scaled_linear
from optpipe.kernels.quant.fp8_rows import Fp8Rows
from tests.conftest import needs_fp8
from tests.support.calls import distance
from tests.support.kernels import DTYPES, launch, modulated, quick, random

pytestmark = [needs_fp8, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # From NumPy.
ALL_DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ACTIVATIONS = {
    "quantize_rows": lambda x: x,
    "gelu_fp8": lambda x: functional.gelu(x, approximate="tanh"),
    "swiglu_fp8": lambda x, up: functional.silu(x) * up,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def sentinels(monkeypatch):
    """Surrounds the values and scales with known bytes, and checks that nothing wrote there."""
    margins = []

    def guarded(like):
        buffer = torch.full((like.nbytes + 512,), 0x55, dtype=torch.uint8, device=like.device)
        margins.extend([buffer[:256], buffer[-256:]])
        return buffer[256:-256].view(like.dtype).view(like.shape)

    for module in (adaptive_norm, quantize_rows):
        monkeypatch.setattr(
            module, "empty_rows", lambda *args: tuple(map(guarded, fp8_rows.empty_rows(*args)))
        )
    yield
    assert margins
    assert all((margin == 0x55).all() for margin in margins)


def assert_nearest_values(values, scales, exact, order=torch.inf):
    """Each value is within half a step of the e4m3 grid that its row's norm sets."""
    assert (values.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
    assert (values.shape, scales.shape) == (exact.shape, exact.shape[:-1])
    unit = exact.norm(order, -1, True) / 448
    torch.testing.assert_close(scales.double()[..., None], unit, rtol=1e-4, atol=1e-9)
    wanted = exact / scales.double()[..., None]
    step = 2 ** (wanted.abs().clamp_min(2**-6).log2().floor() - 3)
    assert ((values.float().double() - wanted).abs() <= step / 2 + 2e-3).all()


def check_activation(name, device, dtype, rows, width):
    kernel = getattr(quantize_rows, name)
    # Halves of a joined matmul, with rows of very different sizes.
    joined = random(device, dtype, 2, rows, 2 * width)
    joined[0] *= 30
    inputs = joined.chunk(2, dim=-1)[: 1 + (name == "swiglu_fp8")]
    exact = ACTIVATIONS[name](*(x.double() for x in inputs))
    assert_nearest_values(*launch(kernel, *inputs), exact)
    assert_nearest_values(*kernel.reference(*inputs), exact)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("width", [17, 1152, 4096, 4608, 11008])
def test_activations_at_real_and_odd_widths(triton_device, sentinels, name, width):
    for dtype in DTYPES:
        check_activation(name, triton_device, dtype, 1, width)


@quick
@given(st.sampled_from(list(ACTIVATIONS)), st.sampled_from([1, 3, 17]), st.integers(16, 300))
def test_activations_on_any_shape(triton_device, sentinels, name, rows, width):
    torch.manual_seed(width)
    check_activation(name, triton_device, torch.float16, rows, width)


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(1, 17), (3, 1152), (2, 4096)])
def test_norms_give_fp8_rows(triton_device, sentinels, tokens, width, rms):
    for dtype in DTYPES:
        x, branch = random(triton_device, dtype, 2, 2, tokens, width)
        gate, shift, scale = random(triton_device, dtype, 2, 3 * width).chunk(3, dim=1)
        norm = shift, scale, *random(triton_device, dtype, 2, width), 0.01, rms
        assert_nearest_values(
            *launch(adaptive_norm.adaptive_norm_fp8, x, *norm), modulated(x, *norm), order=2
        )
        arguments = x, branch, gate, *norm
        residual, *rows = launch(adaptive_norm.gated_adaptive_norm_fp8, *arguments)
        assert distance(residual, x.double() + gate.double()[:, None] * branch.double()) < 5e-3
        assert_nearest_values(*rows, modulated(residual, *norm), order=2)
        _, *rows = adaptive_norm.gated_adaptive_norm_fp8.reference(*arguments)
        assert distance(fp8_rows.dequantize(*rows), modulated(residual, *norm)) < 0.04


def test_rows_of_zeros_extremes_and_nan(triton_device):
    x = random(triton_device, torch.float32, 5, 48)
    x[0], x[1], x[2, 5], x[3, 40], x[4] = 0, 3e38, torch.inf, torch.nan, 1e-30
    kernel = quantize_rows.quantize_rows
    for rows in launch(kernel, x), kernel.reference(x):
        values = fp8_rows.dequantize(*rows)
        torch.testing.assert_close(values[[0, 1, 4]], x[[0, 1, 4]])
        assert values[2:4].isnan().any(dim=1).all()


@pytest.fixture(params=["dispatch", "rowwise", "tensorwise"])
def matmul(request, device, monkeypatch):
    """Without a GPU, `_scaled_mm` is a fake with the limits of torch 2.11's CUTLASS path."""
    if request.param == "dispatch":
        return scaled_linear.scaled_linear
    if request.param == "tensorwise":
        return scaled_linear.tensorwise_matmul

    def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, use_fast_accum, out):
        assert out is None
        assert a.is_contiguous() and b.t().is_contiguous()
        assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
        assert out_dtype in (torch.float16, torch.bfloat16)
        assert bias is None or bias.dtype == out_dtype
        out = (a.double() @ b.double() * scale_a * scale_b).float()
        return out.bfloat16().view(out_dtype) if bias is None else (out + bias).to(out_dtype)

    if device == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    return scaled_linear.rowwise_matmul


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_the_matmul(device, matmul, dtype, biased):
    for rows, inputs, outputs in ((1,), 16, 16), ((3, 11), 48, 144), ((2, 64), 1152, 256):
        x = fp8_rows.quantize(random(device, dtype, *rows, inputs))
        weight = fp8_rows.quantize(random(device, dtype, outputs, inputs) / inputs**0.5)
        bias = random(device, dtype, outputs) if biased else None
        unquantized = (fp8_rows.dequantize(*pair).double() for pair in (x, weight))
        expected = functional.linear(*unquantized, bias.double() if biased else None)
        actual = matmul(Fp8Rows(*x, dtype), *weight, bias)
        assert actual.dtype == dtype
        assert distance(actual, expected) < 5e-3


def test_a_matmul_that_passes_65504_before_scaling_stays_finite(device, matmul):
    x = fp8_rows.quantize(torch.full((4, 256), 2.0, device=device))
    weight = fp8_rows.quantize(torch.full((32, 256), 0.5, device=device))
    assert (x[0].float() @ weight[0].float().t()).min() > 65504
    with torch.autocast(device, torch.float16):
        out = matmul(Fp8Rows(*x, torch.float16), *weight, None)
    assert distance(out, torch.full_like(out, 256)) < 5e-3


def test_odd_widths_and_no_rows(device):
    x, weight = random(device, torch.float16, 3, 17), random(device, torch.float16, 5, 17)
    out = scaled_linear.scaled_linear(
        Fp8Rows(*fp8_rows.quantize(x), x.dtype), *fp8_rows.quantize(weight), None
    )
    assert distance(out, x.double() @ weight.double().t()) < 0.08

    nothing = Fp8Rows(*quantize_rows.quantize_rows(random(device, x.dtype, 2, 0, 32)), x.dtype)
    weight = fp8_rows.quantize(random(device, torch.float16, 16, 32))
    assert scaled_linear.scaled_linear(nothing, *weight, None).shape == (2, 0, 16)
