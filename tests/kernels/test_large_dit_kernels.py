"""The rotary and SwiGLU kernels against float64, with rotation as a complex product."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optpipe.kernels import FUSED, PLAIN
from optpipe.kernels.rotary import rotary_table
from tests.support.calls import distance
from tests.support.kernels import BOUNDS, DTYPES, attended, launch, normed, quick, random

NO_NORMS = (None, None, 0.0) * 2


def rotated(x, cos, sin, weight=None, bias=None, eps=0.0):
    x = x.double() if weight is None else normed(x.flatten(2), weight, bias, eps).view(x.shape)
    pairs = torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)[:, None]).flatten(-2)


def packed_heads(device, dtype, batch, tokens, heads, kv_heads, head_size):
    packed = random(device, dtype, batch, tokens, heads + 2 * kv_heads, head_size)
    return packed.split([heads, kv_heads, kv_heads], dim=2)


def check_rotary(device, dtype, batch, tokens, heads, kv_heads, head_size, qk_norm):
    query, key, _ = packed_heads(device, dtype, batch, tokens, heads, kv_heads, head_size)
    table = rotary_table(tokens, head_size, query.device)
    norms = NO_NORMS
    if qk_norm:
        norms = (*random(device, dtype, 2, heads * head_size), 0.01)
        norms += (*random(device, dtype, 2, kv_heads * head_size), 0.1)
    expected = rotated(query, *table, *norms[:3]), rotated(key, *table, *norms[3:])
    fused = launch(FUSED.norm_rotary, query, key, *table, *norms)
    plain = PLAIN.norm_rotary(query, key, *table, *norms)
    for ours, reference, exact in zip(fused, plain, expected, strict=True):
        assert distance(ours, exact) < BOUNDS[dtype]
        assert distance(reference, exact) < 2 * BOUNDS[dtype]  # It rounds twice.


def check_swiglu(device, dtype, batch, tokens, width):
    gate, up = (4 * random(device, dtype, batch, tokens + 1, 2 * width))[:, 1:].chunk(2, dim=-1)
    expected = gate.double() / (1 + (-gate.double()).exp()) * up
    assert distance(launch(FUSED.swiglu, gate, up), expected) < BOUNDS[dtype]


def test_the_angles_are_the_position_times_falling_powers_of_10000(device):
    cos, sin = rotary_table(256, 96, torch.device(device))
    angles = [[n * 10000 ** (-2 * j / 96) for j in range(48)] for n in range(256)]
    angles = torch.tensor(angles, dtype=torch.float64, device=device)
    assert distance(cos, angles.cos()) < 1e-5 and distance(sin, angles.sin()) < 1e-5


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "qk_norm"), [(1, True), (31, False), (33, True)])
def test_both_at_the_edges(triton_device, dtype, tokens, qk_norm):
    check_rotary(triton_device, dtype, 1, tokens, 1, 1, 34, qk_norm)
    check_swiglu(triton_device, dtype, 1, tokens, 17)


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("head_size", "hidden"), [(48, 4096), (96, 8192), (128, 11008)])
def test_both_at_the_published_widths(triton_device, dtype, head_size, hidden):
    tokens = 256 if triton_device == "cuda" else 2
    check_rotary(triton_device, dtype, 2, tokens, 32, 32, head_size, qk_norm=True)
    check_swiglu(triton_device, dtype, 2, tokens, hidden)


@pytest.mark.usefixtures("sentinels")
@quick
@given(*(st.integers(1, 3) for _ in range(4)), st.integers(2, 40), st.booleans())
def test_both_on_any_shape(triton_device, batch, tokens, kv_heads, group, pairs, qk_norm):
    heads = group * kv_heads
    check_rotary(triton_device, torch.float32, batch, tokens, heads, kv_heads, 2 * pairs, qk_norm)
    check_swiglu(triton_device, torch.float32, batch, tokens, heads * pairs)


@pytest.mark.usefixtures("sentinels")
def test_swiglu_splits_a_row_that_is_too_wide_to_hold(triton_device, monkeypatch):
    monkeypatch.setattr("optpipe.kernels.swiglu.MAX_BLOCK", 32)
    check_swiglu(triton_device, torch.float32, 2, 2, 70)


@pytest.mark.filterwarnings("ignore:overflow")
def test_extreme_values_stay_accurate(triton_device):
    query = random(triton_device, torch.float32, 1, 2, 2, 32) + 1000
    norm = *random(triton_device, torch.float32, 2, 64), 1e-5
    table = rotary_table(2, 32, query.device)
    out = launch(FUSED.norm_rotary, query, query, *table, *norm, *norm)[0]
    assert distance(out, rotated(query, *table, *norm)) < 2e-4

    gate = torch.tensor([[[-60000, 60000]]], dtype=torch.float16, device=triton_device)
    assert launch(FUSED.swiglu, gate, torch.ones_like(gate)).tolist() == [[[0, 60000]]]


def test_offsets_past_two_to_the_31(triton_device):
    stride = 2**30 + 16
    memory = torch.empty(2 * stride + 64, dtype=torch.float16, device=triton_device)  # Untouched.
    x = memory.as_strided((1, 3, 32), (0, stride, 1)).normal_()
    expected = PLAIN.swiglu(x.double(), x.double())
    assert distance(launch(FUSED.swiglu, x, x), expected) < BOUNDS[torch.float16]
    query, table = x.unflatten(-1, (2, 16)), rotary_table(3, 16, x.device)
    out = launch(FUSED.norm_rotary, query, query[:, :, :1], *table, *NO_NORMS)[0]
    assert distance(out, rotated(query, *table)) < BOUNDS[torch.float16]


def test_rotated_heads_suit_the_attention_kernel_without_a_copy_of_v(triton_device):
    query, key, value = packed_heads(triton_device, torch.float16, 1, 128, 1, 1, 48)
    table = rotary_table(128, 48, query.device)
    query, key = launch(FUSED.norm_rotary, query, key, *table, *NO_NORMS)
    out = launch(FUSED.attention, query, key, value)
    assert distance(out, attended(query, key, value)) < BOUNDS[torch.float16]


def test_layouts_that_they_cannot_read_go_to_the_references(triton_device):
    query = random(triton_device, torch.float32, 3, 2, 2, 8).transpose(0, 1)
    arguments = query, query, *rotary_table(3, 8, query.device), *NO_NORMS
    assert not FUSED.norm_rotary.supports(*arguments)
    assert distance(FUSED.norm_rotary(*arguments)[0], rotated(query, *arguments[2:4])) < 2e-6
    gate = random(triton_device, torch.float32, 2, 8, 3).transpose(1, 2)
    assert not FUSED.swiglu.supports(gate, gate)
    assert distance(FUSED.swiglu(gate, gate), gate * gate.sigmoid() * gate) < 2e-6
