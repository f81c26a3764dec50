"""The kernels of FLUX, SD3 and PixArt against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from optpipe.kernels import FUSED, PLAIN
from optpipe.kernels.quant.fp8_rows import dequantize
from optpipe.kernels.quant.quantize_rows import gelu_beside_fp8
from optpipe.kernels.rotary import rotary_table
from tests.conftest import needs_fp8
from tests.kernels.test_large_dit_kernels import rotated
from tests.support.calls import distance
from tests.support.kernels import BOUNDS, DTYPES, launch, quick, random


def check_head_norm(device, dtype, batch, tokens, heads, head_size, text_tokens, with_rotary):
    query, key, _ = random(device, dtype, batch, tokens, 3, heads, head_size).unbind(2)
    weights = random(device, dtype, 4, head_size)
    table = rotary_table(tokens, head_size, query.device) if with_rotary else (None, None)
    arguments = query, key, *table, *weights, text_tokens, 0.01
    results = launch(FUSED.head_norm, *arguments), PLAIN.head_norm(*arguments)
    for n, x in enumerate((query, key)):
        exact = functional.rms_norm(x.double(), (head_size,), eps=0.01)
        exact[:, :text_tokens] *= weights[2 + n]
        exact[:, text_tokens:] *= weights[n]
        exact = rotated(exact, *table) if with_rotary else exact
        assert distance(results[0][n], exact) < BOUNDS[dtype]
        assert distance(results[1][n], exact) < 2 * BOUNDS[dtype]  # It rounds thrice.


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
    dtype=st.sampled_from(DTYPES),
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 5), st.sampled_from([1, 3, 9])),
    head_size=st.sampled_from([16, 128]),
    text_tokens=st.integers(0, 5),
    with_rotary=st.booleans(),
)
def test_head_norm(triton_device, dtype, sizes, head_size, text_tokens, with_rotary):
    check_head_norm(triton_device, dtype, *sizes, head_size, text_tokens, with_rotary)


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
    check_head_norm("cuda", dtype, 1, 4608, 24, 128, 512, with_rotary=True)
    check_head_norm("cuda", dtype, 2, 4429, 38, 64, 333, with_rotary=False)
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
