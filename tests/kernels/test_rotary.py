"""The rotary kernel in float64: pairs as a complex product, and halves as transformers has them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from optpipe.kernels import FUSED, PLAIN
from optpipe.kernels.rotary import RotaryOptions, rotary_table
from tests.support.calls import distance
from tests.support.kernels import (
    BOUNDS,
    DTYPES,
    attended,
    launch,
    normed,
    packed_heads,
    quick,
    random,
    tables_in_halves,
)

LAYOUTS = ["pairs", "halves", None]
NORMS = [None, "rms by head", "rms across heads", "layer by head", "layer across heads"]


def rotated(x, cos, sin, layout="pairs"):
    x = x.double().contiguous()
    if layout == "halves":
        return apply_rotary_pos_emb(x, x, cos.double(), sin.double(), unsqueeze_dim=2)[0]
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)[:, None]).flatten(-2)


def check(device, dtype, sizes, layout, norm, text_tokens=0, table_rows=1, keep_pitch=False):
    """`sizes` are the batch, tokens, heads, kv heads and head size."""
    (_, tokens, _, _, head_size), table = sizes, (None, None)
    query, key, _ = packed_heads(device, dtype, *sizes)
    if layout == "pairs":
        table = rotary_table(tokens, head_size, query.device)
    elif layout == "halves":
        table = tables_in_halves(device, dtype, table_rows, tokens, head_size)
    kind = norm.split()[0] if norm else "rms"
    given, expected = {"text_tokens": text_tokens, "keep_pitch": keep_pitch}, []
    for name, x in ("query", query), ("key", key):
        if norm:
            spans = x if "by head" in norm else x.flatten(2)
            weight, text_weight, bias = random(device, dtype, 3, spans.shape[-1])
            given[f"{name}_weight"] = weight
            given[f"{name}_text_weight"] = text_weight if text_tokens else None
            given[f"{name}_bias"] = bias if kind == "layer" else None
            spans = normed(spans, eps=0.01, rms=kind == "rms")
            spans[:, :text_tokens] *= text_weight
            spans[:, text_tokens:] *= weight
            x = (spans + bias * (kind == "layer")).view(x.shape)
        expected.append(rotated(x, *table, layout) if layout else x.double())

    arguments = query, key, *table, *RotaryOptions(layout or "pairs", kind, 0.01, **given)
    sides = launch(FUSED.rotary, *arguments), PLAIN.rotary(*arguments)
    for ours, reference, exact in zip(*sides, expected, strict=True):
        assert ours.dtype == reference.dtype == dtype
        assert distance(ours, exact) < BOUNDS[dtype]
        assert distance(reference, exact) < 2 * BOUNDS[dtype]  # It rounds at each step.


def test_the_angles_are_the_position_times_falling_powers_of_10000(device):
    cos, sin = rotary_table(256, 96, torch.device(device))
    angles = [[n * 10000 ** (-2 * j / 96) for j in range(48)] for n in range(256)]
    angles = torch.tensor(angles, dtype=torch.float64, device=device)
    assert distance(cos, angles.cos()) < 1e-5 and distance(sin, angles.sin()) < 1e-5


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("norm", NORMS)
def test_every_layout_with_every_norm(triton_device, layout, norm):
    check(triton_device, torch.float32, (2, 3, 3, 1, 34), layout, norm, 1, table_rows=2)


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_edges(triton_device, dtype):
    check(triton_device, dtype, (1, 1, 1, 1, 34), "halves", None)
    check(triton_device, dtype, (2, 3, 18, 3, 64), "halves", None)
    for tokens, norm in (1, "layer across heads"), (31, None), (33, "layer across heads"):
        check(triton_device, dtype, (1, tokens, 1, 1, 34), "pairs", norm, keep_pitch=True)


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@quick
@given(
    sizes=st.tuples(*(st.integers(1, 3) for _ in range(4))),
    head_size=st.sampled_from([6, 24, 80, 128]),
    norm=st.sampled_from(NORMS),
    text_tokens=st.integers(0, 4),
    keep_pitch=st.booleans(),
)
def test_any_shape(triton_device, layout, sizes, head_size, norm, text_tokens, keep_pitch):
    batch, tokens, kv_heads, group = sizes
    sizes = batch, tokens, group * kv_heads, kv_heads, head_size
    check(triton_device, torch.float32, sizes, layout, norm, text_tokens, batch, keep_pitch)


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    ("sizes", "layout", "norm", "text_tokens"),
    [
        pytest.param((1, 4608, 24, 24, 128), "pairs", "rms by head", 512, id="FLUX"),
        pytest.param((2, 4429, 38, 38, 64), None, "rms by head", 333, id="SD3.5"),
        pytest.param((2, 256, 32, 32, 48), "pairs", "layer across heads", 0, id="Large-DiT 600M"),
        pytest.param((2, 256, 32, 32, 96), "pairs", "layer across heads", 0, id="Large-DiT 3B"),
        pytest.param((2, 256, 32, 32, 128), "pairs", "layer across heads", 0, id="Large-DiT 7B"),
        pytest.param((2, 300, 32, 8, 128), "halves", None, 0, id="Llama 3"),
    ],
)
def test_published_models(triton_device, dtype, sizes, layout, norm, text_tokens):
    if triton_device != "cuda":
        sizes, text_tokens = (sizes[0], 2, *sizes[2:]), min(text_tokens, 1)
    check(triton_device, dtype, sizes, layout, norm, text_tokens)


def test_a_large_mean_stays_accurate(triton_device):
    query = random(triton_device, torch.float32, 1, 2, 2, 32) + 1000
    weight, bias = random(triton_device, torch.float32, 2, 64)
    table = rotary_table(2, 32, query.device)
    options = RotaryOptions("pairs", "layer", 1e-5, weight, weight, bias, bias)
    exact = rotated(normed(query.flatten(2), weight, bias, 1e-5).view(query.shape), *table)
    assert distance(launch(FUSED.rotary, query, query, *table, *options)[0], exact) < 2e-4


def test_offsets_past_two_to_the_31(triton_device):
    stride = 2**30 + 16
    memory = torch.empty(2 * stride + 64, dtype=torch.float16, device=triton_device)  # Untouched.
    query = memory.as_strided((1, 3, 2, 16), (0, stride, 16, 1)).normal_()
    table = rotary_table(3, 16, query.device)
    out = launch(FUSED.rotary, query, query[:, :, :1], *table, *RotaryOptions())[0]
    assert distance(out, rotated(query, *table)) < BOUNDS[torch.float16]


def test_rotated_heads_suit_the_attention_kernel_without_a_copy_of_v(triton_device):
    query, key, value = packed_heads(triton_device, torch.float16, 1, 128, 1, 1, 48)
    table = rotary_table(128, 48, query.device)
    query, key = launch(FUSED.rotary, query, key, *table, *RotaryOptions(keep_pitch=True))
    out = launch(FUSED.attention, query, key, value)
    assert distance(out, attended(query, key, value)) < BOUNDS[torch.float16]


def test_layouts_that_it_cannot_read_go_to_the_reference(triton_device):
    query = random(triton_device, torch.float32, 3, 2, 2, 8).transpose(0, 1)
    table = rotary_table(3, 8, query.device)
    arguments = query, query, *table, *RotaryOptions()
    assert not FUSED.rotary.supports(*arguments)
    assert distance(FUSED.rotary(*arguments)[0], rotated(query, *table)) < 2e-6
