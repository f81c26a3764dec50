"""The SwiGLU kernel against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optpipe.kernels import FUSED, PLAIN
from tests.support.calls import distance
from tests.support.kernels import BOUNDS, DTYPES, launch, quick, random


def check_swiglu(device, dtype, batch, tokens, width):
    gate, up = (4 * random(device, dtype, batch, tokens + 1, 2 * width))[:, 1:].chunk(2, dim=-1)
    expected = gate.double() / (1 + (-gate.double()).exp()) * up
    assert distance(launch(FUSED.swiglu, gate, up), expected) < BOUNDS[dtype]


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 31, 33])
def test_the_edges(triton_device, dtype, tokens):
    check_swiglu(triton_device, dtype, 1, tokens, 17)


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("hidden", [4096, 8192, 11008])
def test_the_published_widths(triton_device, dtype, hidden):
    check_swiglu(triton_device, dtype, 2, 256 if triton_device == "cuda" else 2, hidden)


@pytest.mark.usefixtures("sentinels")
@quick
@given(st.integers(1, 3), st.integers(1, 3), st.integers(2, 360))
def test_any_shape(triton_device, batch, tokens, width):
    check_swiglu(triton_device, torch.float32, batch, tokens, width)


@pytest.mark.usefixtures("sentinels")
def test_it_splits_a_row_that_is_too_wide_to_hold(triton_device, monkeypatch):
    monkeypatch.setattr("optpipe.kernels.swiglu.MAX_BLOCK", 32)
    check_swiglu(triton_device, torch.float32, 2, 2, 70)


@pytest.mark.filterwarnings("ignore:overflow")
def test_extreme_values_stay_accurate(triton_device):
    gate = torch.tensor([[[-60000, 60000]]], dtype=torch.float16, device=triton_device)
    assert launch(FUSED.swiglu, gate, torch.ones_like(gate)).tolist() == [[[0, 60000]]]


def test_offsets_past_two_to_the_31(triton_device):
    stride = 2**30 + 16
    memory = torch.empty(2 * stride + 64, dtype=torch.float16, device=triton_device)  # Untouched.
    x = memory.as_strided((1, 3, 32), (0, stride, 1)).normal_()
    expected = PLAIN.swiglu(x.double(), x.double())
    assert distance(launch(FUSED.swiglu, x, x), expected) < BOUNDS[torch.float16]


def test_layouts_that_it_cannot_read_go_to_the_reference(triton_device):
    gate = random(triton_device, torch.float32, 2, 8, 3).transpose(1, 2)
    assert not FUSED.swiglu.supports(gate, gate)
    assert distance(FUSED.swiglu(gate, gate), gate * gate.sigmoid() * gate) < 2e-6
