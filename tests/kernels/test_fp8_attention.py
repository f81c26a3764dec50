import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from optpipe.kernels.attention import fp8_attention, fp8_heads
from optpipe.kernels.attention.fp8_attention import TILINGS, in_tiles, reference
from optpipe.kernels.rotary import RotaryOptions, rotary
from scripts import measure_attention, time_attention
from tests.conftest import needs_fp8
from tests.support.calls import distance
from tests.support.kernels import DTYPES, attended, packed_heads, quick, random

pytestmark = needs_fp8
PLAIN = None, None, RotaryOptions()
GAUSSIAN_BOUND = 0.07  # Four roundings to e4m3, each of about 0.027.


def fitting(device, head_size=128):
    return [t for t in TILINGS if t.fits(torch.empty(0, device=device).device, head_size)]


@pytest.fixture(params=["reference", "kernel"])
def attend(request, triton_device):
    kernel = partial(in_tiles, fitting(triton_device)[-1])
    return lambda *heads: (reference if request.param == "reference" else kernel)(*heads, *PLAIN)


def rotation_for(q, norm, table):
    batch, tokens, heads, head_size = q.shape
    span = heads * head_size if norm == "across" else head_size
    weights = 1 + 0.3 * random(q.device, q.dtype, 4, span)
    options = RotaryOptions(eps=1e-6)
    if norm:
        options = options._replace(query_weight=weights[0], key_weight=weights[1])
    if norm == "text":
        text = {"query_text_weight": weights[2], "key_text_weight": weights[3]}
        options = options._replace(text_tokens=tokens // 3, **text)
    if not table:
        return None, None, options
    rows = (batch, tokens) if table == "by batch" else (tokens,)
    angles = 10 * random(q.device, torch.float32, *rows, head_size // 2)
    return angles.cos(), angles.sin(), options


def quantized_by_the_kernel(*arguments):
    """Laid out as the reference's are."""
    (q, k, v), scales = fp8_heads.launch_quantize(*arguments)
    v = v.view(torch.uint8).flatten(-2).unflatten(-1, (-1, fp8_heads.TILE // 16, 4, 2, 2))
    v = v.transpose(-3, -2).flatten(-4).mT.view(k.dtype)
    return fp8_heads.Fp8Heads(torch.stack([q, k, v]), scales)


@quick
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(2, 300), st.integers(1, 2)),
    head_size=st.sampled_from([16, 32, 64, 72, 128]),
    norm=st.sampled_from([None, "head", "across", "text"]),
    table=st.sampled_from([None, "shared", "by batch"]),
    dtype=st.sampled_from(DTYPES),
    tiling=st.integers(0, len(TILINGS) - 1),
)
@example((1, 256, 2), 128, "text", "shared", torch.float16, 3)
@example((2, 385, 2), 32, "across", "by batch", torch.float16, 1)
@example((1, 127, 3), 72, "head", "shared", torch.float32, 0)
def test_the_kernel_rounds_as_its_reference_does(
    triton_device, shape, head_size, norm, table, dtype, tiling
):
    torch.manual_seed(0)
    q, k, v = packed_heads(triton_device, dtype, *shape, shape[2], head_size)
    v *= 1 + torch.arange(shape[1], device=v.device)[:, None, None] // 128  # Tiles' scales differ.
    *tables, options = rotation = rotation_for(q, norm, table)
    assert fp8_heads.supports(q, k, v, *rotation)
    tilings = fitting(triton_device, head_size)
    actual = in_tiles(tilings[tiling % len(tilings)], q, k, v, *rotation)
    assert actual.dtype == dtype
    # In two stages, since one key that rounds the other way moves many weights.
    ours, theirs = (f(q, k, v, *rotation) for f in (quantized_by_the_kernel, fp8_heads.quantize))
    torch.testing.assert_close(ours.scales, theirs.scales, rtol=1e-4, atol=0)
    differing = (ours.values.float() != theirs.values.float()).float().mean()
    assert differing < (0.02 if q.is_cuda else 0.001)  # A GPU's division breaks ties otherwise.
    with patch.object(fp8_attention, "quantize", lambda *_: ours):
        assert distance(actual, reference(q, k, v, *rotation)) < (0.015 if q.is_cuda else 0.002)
    exact = attended(*rotary.reference(q.double(), k.double(), *tables, *options), v)
    assert distance(actual, exact) < GAUSSIAN_BOUND


@pytest.mark.parametrize("tokens", [1, 130])
def test_nothing_is_written_outside_and_any_strides_serve(triton_device, sentinels, tokens):
    q, k = random(triton_device, torch.float16, 2, 1, 2, tokens, 24).transpose(2, 3)
    v = random(triton_device, torch.float16, 1, 24, 2, tokens).permute(0, 3, 2, 1)
    actual = in_tiles(fitting(triton_device)[-1], q, k, v, *PLAIN)
    assert distance(actual, attended(q, k, v)) < GAUSSIAN_BOUND


def test_a_large_mean_in_the_keys_costs_nothing(triton_device, attend):
    q, k, v = random(triton_device, torch.float32, 3, 1, 200, 1, 32)
    k += 50 * random(triton_device, torch.float32, 32)
    assert distance(attend(q, k, v), attended(q, k, v)) < GAUSSIAN_BOUND


def test_weak_keys_still_count_after_a_strong_one(triton_device, attend):
    """Their weights are 2**-20 of the first's, whose value is zero."""
    q, k, v = torch.zeros(3, 1, 384, 1, 32, device=triton_device)
    q[..., 0], k[:, 0, :, 0], v[:, 128:] = 32**0.5, 13.86, 1
    assert distance(attend(q, k, v), attended(q, k, v)) < 0.01


@pytest.mark.parametrize("size", [0, 1e-7, 300, 65504])
def test_float16_stays_finite(triton_device, attend, size):
    q, k, v = (size * random(triton_device, torch.float32, 3, 1, 260, 1, 32).clamp(-1, 1)).half()
    v[:, 128:256] = 0
    assert attend(q, k, v).isfinite().all()
    largest = torch.full_like(v, 65504)
    assert distance(attend(q.clamp(-1, 1), k.clamp(-1, 1), largest), largest.flatten(2)) < 0.02


def test_nan_is_not_hidden(triton_device, attend):
    q, k, v = random(triton_device, torch.float16, 3, 1, 130, 1, 32)
    v[0, 7, 0, 3] = torch.nan
    assert attend(q, k, v)[..., 3].isnan().all()


def test_tables_of_another_length_are_declined():
    q, k, v = torch.zeros(3, 1, 130, 1, 32)
    table = torch.zeros(129, 16)
    assert not fp8_heads.supports(q, k, v, table, table, RotaryOptions())


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [32, 64, 128])
@pytest.mark.parametrize("tokens", [4608, 32760])
def test_every_tiling_sums_many_keys_in_float32(tokens, head_size):
    """Flat weights on values with a mean: a 14-bit sum would stop growing."""
    q, k, v = random("cuda", torch.bfloat16, 3, 1, tokens, 2, head_size)
    q, v = q * 0.1, v + 4
    expected = reference(q, k, v, *PLAIN)
    for tiling in fitting("cuda", head_size):
        actual = in_tiles(tiling, q, k, v, *PLAIN)
        assert distance(actual, expected) < 0.005
        assert torch.equal(actual, in_tiles(tiling, q, k, v, *PLAIN))


def test_nothing_is_returned_where_16_bits_win(triton_device, monkeypatch):
    heads = random(triton_device, torch.float16, 3, 1, 40, 1, 32)
    monkeypatch.setattr(fp8_attention.Autotuner, "choose", lambda *_: fp8_attention.in_16_bits)
    assert fp8_attention.attention(*heads, *PLAIN) is None


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(n, marks=pytest.mark.sweep) for n in ("DINOv2", "ViT", "Whisper", "demo")),
        "demo-video",
    ],
)
def test_every_layer_of_a_trained_model_is_accurate(device, name):
    try:
        calls = measure_attention.record(measure_attention.models()[name])
    except OSError:
        if name.startswith("demo"):
            raise
        pytest.skip(f"{name} cannot be fetched")
    cosines = list(measure_attention.cosines(calls, device, torch.float16))
    assert len(cosines) >= 4
    assert all(cosine >= 0.995 for cosine in cosines), cosines


@pytest.mark.sweep
def test_the_benchmark_checks_what_it_times(triton_device, monkeypatch, capsys):
    monkeypatch.setattr(time_attention, "time_on_device", lambda run: 1.0)
    small = time_attention.Shape(heads=1, tokens=130, norm_width=128)
    table = partial(time_attention.print_table, small, device=triton_device, dtype=torch.float16)
    assert table(time_attention.CANDIDATES)
    monkeypatch.setattr(fp8_attention, "in_tiles", lambda _, query, *rest: query.flatten(2))
    assert not table(TILINGS)
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.sweep
def test_it_compiles_for_hopper_and_ada_and_hopper_wastes_nothing():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compile_fp8_attention"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *hopper, ada = result.stdout.splitlines()
    assert "matmul=mma" in ada
    assert hopper == ["spills=False matmul=wgmma exchanges=False"] * (len(TILINGS) + 1)
