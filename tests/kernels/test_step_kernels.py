"""The kernels of FLUX, SD3 and PixArt against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from optpipe.kernels import FUSED, PLAIN
from optpipe.kernels.quant.fp8_rows import dequantize
from optpipe.kernels.quant.quantize_rows import gelu_beside_fp8, swiglu_beside_fp8
from tests.conftest import needs_fp8
from tests.support.calls import distance
from tests.support.kernels import BOUNDS, DTYPES, launch, quick, random


def check_attention(device, dtype, batch, queries, keys, heads, head_size, masked):
    query = random(device, dtype, batch, queries, 2, heads, head_size)[:, :, 0]
    key, value = random(device, dtype, batch, keys, 2, heads, head_size).unbind(2)
    scores = torch.einsum("bqhd,bkhd->bhqk", query.double(), key.double()) / head_size**0.5
    bias = None
    if masked:
        bias = random(device, dtype, batch, keys)
        bias[bias < 0] = -10000
        bias[0, keys // 3 :] = -10000
        scores += bias[:, None, None]
    exact = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value.double()).flatten(2)
    assert (
        distance(launch(FUSED.cross_attention, query, key, value, bias), exact) < 2 * BOUNDS[dtype]
    )


@quick
@given(
    batch=st.integers(1, 2),
    queries=st.sampled_from([1, 31, 129]),
    keys=st.sampled_from([1, 33, 128, 300]),
    head_size=st.sampled_from([16, 24, 72]),
    masked=st.booleans(),
)
def test_cross_attention(triton_device, batch, queries, keys, head_size, masked):
    check_attention(triton_device, torch.float16, batch, queries, keys, 2, head_size, masked)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_real_sizes(dtype):
    for queries, keys, masked in [(4096, 300, True), (3952, 120, True), (4096, 20, False)]:
        check_attention("cuda", dtype, 1, queries, keys, 4, 72, masked)


@quick
@given(
    dtype=st.sampled_from(DTYPES),
    width=st.sampled_from([17, 64]),
    parts=st.integers(1, 2),
    gated=st.booleans(),
)
def test_gated_add(triton_device, dtype, width, parts, gated):
    x = random(triton_device, dtype, 2, 4, width)[:, 1:]
    branch = random(triton_device, dtype, 2, 3, parts * width)
    bias, *_ = vectors = random(triton_device, dtype, 3, width)
    update = branch.double().unflatten(-1, (parts, width)).sum(2) + bias
    exact = x + update * (vectors[1:, None] if gated else 1)
    arguments = x, branch, vectors[1:] if gated else None, bias
    assert distance(launch(FUSED.gated_add, *arguments), exact) < BOUNDS[dtype]
    assert distance(PLAIN.gated_add(*arguments), exact) < 2 * BOUNDS[dtype]


@needs_fp8
@quick
@given(
    left=st.sampled_from([1, 24, 64]),
    right=st.sampled_from([17, 96]),
    size=st.sampled_from([1, 90]),
)
def test_gelu_beside_another_input_in_fp8(triton_device, left, right, size):
    first = size * random(triton_device, torch.float16, 2, 3, left)
    second = random(triton_device, torch.float16, 2, 3, right + 1)[..., 1:]
    rows = dequantize(*launch(gelu_beside_fp8, first, second))
    assert distance(rows[..., :left], first) < 0.05
    assert distance(rows[..., left:], functional.gelu(second.double(), approximate="tanh")) < 0.05


@needs_fp8
@quick
@given(
    left=st.sampled_from([1, 24, 64]),
    right=st.sampled_from([17, 96]),
    size=st.sampled_from([1, 90]),
)
def test_swiglu_beside_another_input_in_fp8(triton_device, left, right, size):
    first = size * random(triton_device, torch.float16, 2, 3, left)
    gate, up = random(triton_device, torch.float16, 2, 3, 2 * right + 1)[..., 1:].chunk(2, -1)
    arguments = first, gate, up
    for result in launch(swiglu_beside_fp8, *arguments), swiglu_beside_fp8.reference(*arguments):
        rows = dequantize(*result)
        assert distance(rows[..., :left], first) < 0.05
        assert distance(rows[..., left:], functional.silu(gate.double()) * up) < 0.05
