"""The int4 matmul, by each candidate, against PyTorch in float64."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from optpipe.kernels.quant import in_chunks, int4_weights
from optpipe.kernels.quant import int4_linear as kernel
from optpipe.kernels.quant.int4_linear import int4_linear
from optpipe.transforms.quantize.int4 import Int4Linear
from tests.support.calls import count_calls, distance
from tests.support.kernels import BOUNDS, DTYPES, launch, quick, random

ROWS_OF_EACH_FORM = [1, 5, 33]


def every_result(x, weight_q, scales, bias=None):
    candidates = kernel.autotuner(x, weight_q).candidates
    results = {name: candidate(weight_q, x, scales, bias) for name, candidate in candidates.items()}
    return results | {"reference": kernel.reference(x, weight_q, scales, bias)}


def exact(x, weight_q, scales, bias=None, by="triton"):
    """From the documented layout. cuBLAS is given the weights in x's type, as by a stock layer."""
    k = torch.arange(x.shape[-1], device=x.device)
    levels = weight_q[:, k // 64 * 16 + k % 16].int() >> (k % 64 // 16 * 4).int() & 15
    scale, offset = scales.double()[:, k // 64].unbind(-1)
    weight = (levels - 8) * scale + offset
    if by == "cublas" or (by == "reference" and x.is_cuda):
        weight = weight.to(x.dtype).double()
    return functional.linear(x.double(), weight, None if bias is None else bias.double())


def check(device, dtype, rows, width, depth, biased=True, mean=0):
    x = random(device, dtype, rows, depth) + mean
    layer = Int4Linear.encode(random(device, dtype, width, depth) / depth**0.5)
    arguments = x, *layer, random(device, dtype, width) if biased else None
    for name, result in every_result(*arguments).items():
        assert result.dtype == dtype
        assert distance(result, exact(*arguments, by=name)) < BOUNDS[dtype], name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 8, 64])
def test_every_level_converts_exactly_in_every_place(triton_device, dtype, rows):
    weight = ((torch.arange(16)[:, None] + torch.arange(64) // 3) % 16 - 8.0).to(triton_device)
    ones = torch.ones(16, 1, 1, device=triton_device)
    layer = int4_weights.pack(weight[:, None], ones, 0 * ones)
    stride = rows if triton_device == "cuda" else max(rows, 9)
    for x in torch.eye(64, dtype=dtype, device=triton_device).split(stride):
        for name, result in every_result(x[:rows], *layer).items():
            assert torch.equal(result, x[:rows] @ weight.t().to(dtype)), name


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("rows", [1, 2, 16, 17, 130])
def test_every_candidate(triton_device, rows):
    for dtype in DTYPES:
        check(triton_device, dtype, rows, 35, 64 * (67 if rows == 1 else 19))


@quick
@given(
    st.sampled_from([1, 3, 9, 31]),
    st.integers(1, 70),
    st.sampled_from([1, 2, 9]),
    st.booleans(),
    st.sampled_from([0, 30]),
)
@example(1, 1, 9, False, 30)
def test_any_shape_and_mean(triton_device, rows, width, groups, biased, mean):
    torch.manual_seed(width)
    check(triton_device, torch.float16, rows, width + 8 * bool(mean), 64 * groups, biased, mean)


@pytest.mark.parametrize(("rows", "stages"), [(1, 4), (8, 1)])
def test_no_tiling_pipelines_one_row_or_gives_the_gemv_more(rows, stages):
    with pytest.raises(ValueError, match="only the GEMV"):
        kernel.Tiling(rows, 32, 8, warps=4, stages=stages)


@pytest.mark.parametrize("size", [1e-15, 1e13])
def test_the_gemv_keeps_its_precision_far_from_one(triton_device, size):
    x, weight = (random(triton_device, torch.float32, n, 128) for n in (1, 9))
    arguments = x * size, *Int4Linear.encode(weight), None
    assert distance(launch(int4_linear, *arguments) / size, exact(*arguments) / size) < 2e-6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy.
@pytest.mark.parametrize("rows", ROWS_OF_EACH_FORM)
def test_nan_and_infinity_are_not_hidden_and_do_not_spread(triton_device, rows):
    x, weight = (random(triton_device, torch.float16, n, 64) for n in (rows, 3))
    weight[0, 3], weight[1, 9] = torch.nan, torch.inf
    for name, result in every_result(x, *Int4Linear.encode(weight)).items():
        assert not result[:, :2].isfinite().any() and result[:, 2].isfinite().all(), name


@pytest.mark.parametrize("rows", ROWS_OF_EACH_FORM)
def test_a_matmul_that_passes_65504_before_scaling_stays_finite(triton_device, rows):
    x = torch.full((rows, 64), 1000, dtype=torch.float16, device=triton_device)
    weight = torch.full((8, 64), 0.25, device=triton_device)
    for name, result in every_result(x, *Int4Linear.encode(weight)).items():
        assert (result == 16000).all(), name


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(12288, 4096), (4096, 11008), (50257, 768)])
def test_real_layers(dtype, shape):
    for rows in (1, 8, 100):
        check("cuda", dtype, rows, *shape, biased=False)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", ROWS_OF_EACH_FORM)
def test_offsets_past_two_to_the_31(rows):
    weight_q = torch.randint(-(2**15), 2**15, (2**19 + 64, 2**12), dtype=torch.int16, device="cuda")
    scales = torch.rand(len(weight_q), 2**8, 2, dtype=torch.bfloat16, device="cuda") / 1000
    x = random("cuda", torch.float16, rows, 2**14)
    for name, candidate in kernel.autotuner(x, weight_q).candidates.items():
        result = candidate(weight_q, x, scales, None)[:, -64:]
        expected = exact(x, weight_q[-64:], scales[-64:], by=name)
        assert distance(result, expected) < BOUNDS[x.dtype], name


def test_views_no_rows_and_a_wrong_width(triton_device):
    layer = *Int4Linear.encode(random(triton_device, torch.float16, 9, 64)), None
    x = random(triton_device, torch.float16, 2, 3, 128)
    for view in x[:, -1:, :64], x[..., ::2], x[0, 0, 1:65], x[:1, :1, 64:].expand(2, 2, -1):
        assert distance(launch(int4_linear, view, *layer), exact(view, *layer)) < BOUNDS[x.dtype]
    assert int4_linear(x[:, :0, :64], *layer).shape == (2, 0, 9)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        int4_linear(x, *layer)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_without_triton_a_weight_is_never_unquantized_at_once(device, monkeypatch, dtype):
    monkeypatch.setenv("INFERENCE_OPTIMIZE_TRITON", "0")
    monkeypatch.setattr(in_chunks, "CPU_CHUNK" if device == "cpu" else "GPU_CHUNK", 8 * 64)
    chunks = count_calls(monkeypatch, kernel, "dequantize")
    x, weight, bias = (random(device, dtype, *shape) for shape in [(2, 3, 64), (19, 64), [19]])
    arguments = x, *Int4Linear.encode(weight), bias
    assert distance(int4_linear(*arguments), exact(*arguments, by="reference")) < BOUNDS[dtype]
    assert [len(weight_q) for weight_q, *_ in chunks] == [8, 8, 3]


@pytest.mark.sweep
def test_one_binary_for_each_tiling_serves_every_size_with_nothing_slow_in_it():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compile_int4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    binaries = json.loads(result.stdout)
    counts = Counter(binary["program"] for binary in binaries)
    assert counts == {"gemv_program": 2, "tile_program": 2 * 3, "_dequantize_program": 2}
    for binary in binaries:
        assert not binary["converts_integers"] and not binary["flushes_subnormals"]
        assert binary["loads_16_bytes"]
        assert binary["waits_for_loads"] == (binary["program"] != "tile_program")
