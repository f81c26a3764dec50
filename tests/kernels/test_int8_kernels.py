"""The int8 matmul, by each candidate, against PyTorch in float64."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from optpipe.kernels.quant import in_chunks, int8_weights
from optpipe.kernels.quant import int8_linear as kernel
from optpipe.kernels.quant.int8_linear import int8_linear
from tests.support.calls import count_calls, distance
from tests.support.kernels import (
    BOUNDS,
    DTYPES,
    launch,
    quick,
    random,
)

ROWS_OF_EACH_FORM = [1, 5, 33]


def every_result(x, weight_q, scales, bias=None):
    candidates = kernel.autotuner(x, weight_q).candidates
    results = {name: candidate(weight_q, x, scales, bias) for name, candidate in candidates.items()}
    return results | {"reference": kernel.reference(x, weight_q, scales, bias)}


def exact(x, weight_q, scales, bias=None):
    weight = weight_q.double() * scales.double()[:, None]
    return functional.linear(x.double(), weight, None if bias is None else bias.double())


def check(device, dtype, rows, width, depth, biased=True):
    x = random(device, dtype, rows, depth)
    layer = int8_weights.quantize(random(device, dtype, width, depth) / depth**0.5)
    arguments = x, *layer, random(device, dtype, width) if biased else None
    expected = exact(*arguments)
    for name, result in every_result(*arguments).items():
        assert result.dtype == dtype
        assert distance(result, expected) < BOUNDS[dtype], name


def test_quantized_weights_are_the_nearest_and_nothing_is_clipped(device):
    weight = random(device, torch.float32, 6, 37)
    weight[0], weight[1], weight[2], weight[3, 7] = 0, weight[1] * 1e-20, 3e38, -90
    weight_q, scales = int8_weights.quantize(weight)
    assert weight_q.abs().amax(1).tolist() == [0, 127, 127, 127, 127, 127]
    assert ((weight.double() / scales[:, None] - weight_q).abs() <= 0.5001).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy.
@pytest.mark.parametrize("rows", ROWS_OF_EACH_FORM)
def test_nan_and_infinity_are_not_hidden(triton_device, rows):
    x, weight = (random(triton_device, torch.float16, n, 32) for n in (rows, 3))
    weight[0, 3], weight[1, 9] = torch.nan, torch.inf
    for name, result in every_result(x, *int8_weights.quantize(weight)).items():
        assert not result[:, :2].isfinite().any() and result[:, 2].isfinite().all(), name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", ROWS_OF_EACH_FORM)
def test_every_code_converts_exactly_in_every_place(triton_device, dtype, rows):
    """A GPU converts int8 by moving their bits, four at a time."""
    count = 256 if triton_device == "cuda" else 8
    weight_q = (torch.arange(count)[:, None] + 17 * torch.arange(16)).to(triton_device, torch.int8)
    scales = torch.ones(count, device=triton_device)
    for first in range(4):
        places = (first + torch.arange(rows, device=triton_device)) % 16
        x = functional.one_hot(places, 16).to(dtype)
        for name, result in every_result(x, weight_q, scales).items():
            assert torch.equal(result, weight_q.t()[places].to(dtype)), name


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("rows", [1, 2, 16, 17, 130])
def test_every_candidate(triton_device, rows):
    for dtype in DTYPES:
        check(triton_device, dtype, rows, 67, 2096 if rows == 1 else 592)


@quick
@given(
    st.sampled_from([1, 3, 31]),
    st.integers(1, 70),
    st.sampled_from([1, 16, 17, 48, 300]),
    st.booleans(),
)
def test_any_shape(triton_device, rows, width, depth, biased):
    torch.manual_seed(width)
    check(triton_device, torch.float16, rows, width, depth, biased)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(12288, 4096), (4096, 11008), (8192, 28672), (50257, 768)])
def test_real_layers(dtype, shape):
    for rows in (1, 8, 300):
        check("cuda", dtype, rows, *shape, biased=False)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", ROWS_OF_EACH_FORM)
def test_offsets_past_two_to_the_31(rows):
    weight_q = torch.randint(-127, 128, (2**17 + 64, 2**14), dtype=torch.int8, device="cuda")
    x, scales = random("cuda", torch.float16, rows, 2**14), torch.rand(len(weight_q)).cuda() / 1000
    expected = exact(x, weight_q[-64:], scales[-64:])
    for name, result in every_result(x, weight_q, scales).items():
        assert distance(result[:, -64:], expected) < BOUNDS[x.dtype], name


@pytest.mark.parametrize("rows", ROWS_OF_EACH_FORM)
def test_a_matmul_that_passes_65504_before_scaling_stays_finite(triton_device, rows):
    x = torch.full((rows, 64), 1000, dtype=torch.float16, device=triton_device)
    weight_q, scales = int8_weights.quantize(torch.full((8, 64), 0.25, device=triton_device))
    assert x[0, 0].item() * weight_q[0, 0].item() > 65504
    for name, result in every_result(x, weight_q, scales).items():
        assert (result == 16000).all(), name


def test_views_no_rows_and_a_wrong_width(triton_device):
    layer = *int8_weights.quantize(random(triton_device, torch.float16, 9, 32)), None
    x = random(triton_device, torch.float16, 2, 3, 64)
    for view in x[:, -1:, :32], x[..., ::2], x[0, 0, 1:33], x[:1, :1, 32:].expand(2, 2, -1):
        assert distance(launch(int8_linear, view, *layer), exact(view, *layer)) < BOUNDS[x.dtype]
    assert int8_linear(x[:, :0, :32], *layer).shape == (2, 0, 9)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        int8_linear(x, *layer)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_without_triton_a_weight_is_never_unquantized_at_once(device, monkeypatch, dtype):
    monkeypatch.setenv("INFERENCE_OPTIMIZE_TRITON", "0")
    monkeypatch.setattr(in_chunks, "CPU_CHUNK" if device == "cpu" else "GPU_CHUNK", 8 * 32)
    chunks = count_calls(monkeypatch, kernel, "dequantize")
    x, weight, bias = (random(device, dtype, *shape) for shape in [(2, 3, 17), (19, 17), [19]])
    arguments = x, *int8_weights.quantize(weight), bias
    assert distance(int8_linear(*arguments), exact(*arguments)) < BOUNDS[dtype]
    assert [len(weight_q) for weight_q, *_ in chunks] == [8, 8, 3]


@pytest.mark.sweep
def test_one_binary_for_each_tiling_serves_every_size_with_no_slow_conversion():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compile_int8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    binaries = json.loads(result.stdout)
    assert Counter(binary["program"] for binary in binaries) == {
        "_one_row_program": 2,
        "_tile_program": 2 * 2,
        "_dequantize_program": 2,
    }
    for binary in binaries:
        assert not binary["converts_integers"]
        assert binary["loads_16_bytes"] or binary["program"] == "_dequantize_program"
