"""The matmuls that end in SwiGLU, or in GELU and fp8."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from optpipe.kernels import FUSED
from optpipe.kernels.matmul import persistent
from optpipe.kernels.quant.fp8_rows import Fp8Rows, dequantize, quantize
from optpipe.kernels.quant.scaled_matmul import scaled_gelu
from tests.support.calls import count_calls, distance
from tests.support.kernels import BOUNDS, DTYPES, quick, random

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="it is for Hopper",
)
SIZES = st.sampled_from([(1, 16, 16), (300, 272, 272), (127, 400, 48)])


def exact_swiglu(x, weight):
    gate, up = (x.double() @ weight.double().t()).chunk(2, -1)
    return functional.silu(gate) * up


@pytest.mark.parametrize("dtype", DTYPES[1:])
@quick
@given(sizes=SIZES, batch=st.integers(1, 2))
def test_swiglu(triton_device, sentinels, monkeypatch, dtype, sizes, batch):
    monkeypatch.setattr(persistent, "GROUP", 2)
    rows, width, depth = sizes
    x = random(triton_device, dtype, batch, rows, depth)
    weight = random(triton_device, dtype, 2 * width, depth) / depth**0.5
    assert distance(persistent.launch_swiglu(x, weight), exact_swiglu(x, weight)) < BOUNDS[dtype]


@quick
@given(sizes=SIZES, has_bias=st.booleans())
def test_gelu_in_fp8(triton_device, sizes, has_bias):
    rows, width, depth = sizes
    sizes_of_rows = torch.logspace(-2, 1, rows, device=triton_device)[:, None]
    x = random(triton_device, torch.float32, 2, rows, depth) * sizes_of_rows
    x, weight = quantize(x, True), quantize(random(triton_device, x.dtype, width, depth), True)
    bias = random(triton_device, torch.float16, width) if has_bias else None
    exact = dequantize(*x).double() @ dequantize(*weight).double().t() + (bias if has_bias else 0)
    out = persistent.launch_scaled_gelu(weight[0], Fp8Rows(*x, torch.float16), weight[1], bias)
    assert distance(dequantize(*out[:2]), functional.gelu(exact, approximate="tanh")) < 0.04


def test_only_matmuls_that_fill_the_gpu_come_here(triton_device, monkeypatch):
    launches = count_calls(monkeypatch, persistent, "_launch")
    many, width = (4096, 4352) if triton_device == "cuda" else (128, 32)
    weight = random(triton_device, torch.float16, width, 64) / 8
    for rows, expected in ((7, 0), (many, 2)):
        x = random(triton_device, torch.float16, 1, rows, 64)
        assert distance(FUSED.linear_swiglu(x, weight), exact_swiglu(x, weight)) < 1e-3
        scaled_gelu(Fp8Rows(*quantize(x, True), x.dtype), *quantize(weight, True), None, False)
        assert len(launches) == expected


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x = random("cuda", torch.bfloat16, 1, 64).repeat(2**18 + 5, 1)[None]
    weight = random("cuda", torch.bfloat16, 2 * 8192, 64) / 8
    out = persistent.launch_swiglu(x, weight)
    assert torch.equal(out[0, -1], out[0, 0])
    assert distance(out[:, -1:], exact_swiglu(x[:, -1:], weight)) < BOUNDS[torch.bfloat16]
