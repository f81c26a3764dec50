"""Llama's attention and GEMV kernels against transformers' own functions in float64."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from optpipe.kernels import FUSED
from optpipe.kernels.attention import decode_attention
from optpipe.kernels.attention.prefill_attention import as_bias, prefill_attention
from optpipe.kernels.matmul import gemv
from tests.support.calls import distance
from tests.support.kernels import (
    BOUNDS,
    DTYPES,
    attended,
    packed_heads,
    quick,
    random,
    tables_in_halves,
)


def rotated(*tensors):
    return apply_rotary_pos_emb(*(x.double() for x in tensors), unsqueeze_dim=2)


def check_decoding(device, dtype, lengths, group, kv_heads, head_size, unused_rows=0, gain=1):
    """Slots that a row does not own hold NaN for the kernel, which must not read or write them."""
    batch, slots, heads = len(lengths) + unused_rows, max(lengths), group * kv_heads
    query, key, value = packed_heads(device, dtype, batch, 1, heads, kv_heads, head_size)
    angles = tables_in_halves(device, dtype, batch, 1, head_size)
    exact_query, exact_key = rotated(query, key, *angles)
    before = random(device, dtype, len(lengths), 2, kv_heads, slots + 3, head_size)
    owned = torch.zeros_like(before, dtype=torch.bool)
    after, expected = before.double(), []
    for row, length in enumerate(lengths):
        owned[row, :, :, slots - length : slots] = True
        after[row, 0, :, slots - 1], after[row, 1, :, slots - 1] = exact_key[row], value[row]
        keys, values = after[row, :, :, slots - length : slots].repeat_interleave(group, 1)
        past = (x.transpose(0, 1)[None] for x in (keys, values))
        expected.append(attended(gain * exact_query[row, None], *past))

    for attend, filler in (decode_attention._launch, torch.nan), (decode_attention.reference, 7):
        store = before.where(owned, filler)
        cache = store[:, :, :, :slots]
        places = torch.tensor(decode_attention.locate(cache, lengths, batch), device=device)
        out = attend(query, key, value, *angles, cache, places, gain * head_size**-0.5)
        assert distance(out[: len(lengths)], torch.cat(expected)) < 3 * gain * BOUNDS[dtype]
        assert not out[len(lengths) :].any()
        assert distance(store[owned], after[owned]) < 2 * BOUNDS[dtype]
        assert (store[~owned].nan_to_num(7) == 7).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_decoding_at_the_edges_of_blocks(triton_device, dtype):
    check_decoding(triton_device, dtype, [1, 2, 64, 65, 66, 193, 194], 3, 1, 24, unused_rows=1)


def test_decoding_with_scores_that_would_overflow(triton_device):
    check_decoding(triton_device, torch.float32, [300], 1, 1, 16, gain=100)


@quick
@given(st.lists(st.integers(1, 400), min_size=1, max_size=2), st.sampled_from([1, 8]))
def test_decoding_at_any_lengths(triton_device, lengths, group):
    check_decoding(triton_device, torch.float16, lengths, group, 2, 128)


@pytest.mark.gpu
def test_decoding_with_more_blocks_than_splits(device):
    check_decoding(device, torch.bfloat16, [4096, 2049, 700], 1, 32, 128, unused_rows=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (19, 0), (19, 4)])
def test_prefill_attention(device, dtype, tokens, padding):
    query, key, value = packed_heads(device, dtype, 1, tokens, 4, 2, 16)
    mask = torch.ones(1, 1, tokens, tokens, dtype=torch.bool, device=device).tril()
    mask[..., :padding] = False
    bias = as_bias(mask if padding else None, dtype)
    out = prefill_attention(*(x.transpose(1, 2) for x in (query, key, value)), bias, 0.25)
    assert out.isfinite().all()
    for token in range(padding, tokens):
        past = (x[:, padding : token + 1].repeat_interleave(2, 2) for x in (key, value))
        expected = attended(query[:, token, None], *past)
        assert distance(out[:, :, token].reshape(1, 1, -1), expected) < 2 * BOUNDS[dtype]


@pytest.mark.usefixtures("sentinels")
@quick
@given(st.integers(1, 9), st.sampled_from([17, 2048, 4112]), st.booleans())
def test_one_row_of_any_shape(triton_device, width, depth, with_bias):
    x, weight = (random(triton_device, torch.float16, rows, depth) for rows in (1, width))
    bias = random(triton_device, torch.float16, width) if with_bias else None
    expected = x.double() @ weight.double().T + (bias if with_bias else 0)
    assert FUSED.gemv.supports(x, weight, bias)
    assert distance(gemv.in_triton(weight, x, bias), expected) < BOUNDS[x.dtype]


def test_one_binary_serves_every_length_and_reads_16_bytes_at_a_time():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compile_llama"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    binaries, with_options = json.loads(result.stdout).values()
    assert len(binaries) == 2 * 4
    binaries += [binary for binary in with_options if binary["program"] == "_split_program"]
    assert len(binaries) == 2 * 4 + 3
    least = {"_split_program": 16}  # A block of keys and one of values, among 128 threads.
    assert all(binary["wide_loads"] >= least.get(binary["program"], 4) for binary in binaries)
