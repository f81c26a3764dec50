"""Attention over keys that were padded to whole tiles."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optpipe.kernels import FUSED
from optpipe.kernels.attention import padded_attention
from tests.support.calls import count_calls, distance
from tests.support.kernels import BOUNDS, DTYPES, attended, packed_heads, quick

needs_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="it is for Hopper",
)


@needs_hopper
@pytest.mark.parametrize("dtype", DTYPES[1:])
@quick
@given(
    sizes=st.sampled_from([(1, 127, 3), (2, 129, 1), (1, 250, 9)]),
    shared_mean=st.sampled_from([0, -2, 2]),
)
def test_the_padding_leaves_no_trace(triton_device, dtype, sizes, shared_mean):
    """A shared mean puts every score near 45 or -45, where keys of zero would not do."""
    batch, keys, heads = sizes
    query, key, value = packed_heads(triton_device, dtype, batch, keys, heads, heads, 128)
    query, key = query[:, :5] * 0.2 + abs(shared_mean), key.add_(shared_mean)
    out = padded_attention.attention(query, key, value)
    assert distance(out, attended(query, key, value)) < 2 * BOUNDS[dtype]


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("keys", "pads"), [(16385, 1), (16384, 0), (4097, 0)])
def test_only_long_ragged_attention_is_padded(monkeypatch, keys, pads):
    calls = count_calls(monkeypatch, padded_attention, "attention")
    query, key, value = packed_heads("cuda", torch.bfloat16, 1, keys, 2, 2, 128)
    out = FUSED.attention(query, key, value)
    assert len(calls) == pads
    assert distance(out[:, -9:], attended(query[:, -9:], key, value)) < BOUNDS[torch.bfloat16]
