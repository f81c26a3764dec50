"""Each Triton kernel against PyTorch in float64: interpreted on a CPU, compiled on a GPU."""

import subprocess
import sys

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

import optpipe
from optpipe.kernels import FUSED, PLAIN
from optpipe.kernels.attention.flash_attention import MAX_TOKENS
from tests.support.calls import distance
from tests.support.kernels import (
    BOUNDS,
    DTYPES,
    attended,
    launch,
    modulated,
    normed,
    quick,
    random,
)


def image(device, dtype, *shape):
    return random(device, dtype, *shape).contiguous(memory_format=torch.channels_last)


def group_normed(x, offset, weight, bias, groups, activation=functional.silu):
    x = x.double().contiguous() + (0 if offset is None else offset.double()[..., None, None])
    return activation(functional.group_norm(x, groups, weight.double(), bias.double(), 1e-6))


def check_norms(device, dtype, batch, tokens, width, affine, rms):
    torch.manual_seed(tokens)
    # Views with gaps, as slices of a joined matmul and of the modulation table are.
    x = random(device, dtype, batch, tokens + 1, width + 3)[:, 1:, 3:]
    branch = random(device, dtype, tokens, batch, width).transpose(0, 1)
    gate, shift, scale = random(device, dtype, batch, 3 * width).chunk(3, dim=1)
    weights = tuple(random(device, dtype, 2, width)) if affine else (None, None)
    norm = *weights, 0.01, rms

    out = launch(FUSED.adaptive_norm, x, shift, scale, *norm)
    assert distance(out, modulated(x, shift, scale, *norm)) < BOUNDS[dtype]
    residual, out = launch(FUSED.gated_adaptive_norm, x, branch, gate, shift, scale, *norm)
    assert distance(residual, x.double() + gate.double()[:, None] * branch) < BOUNDS[dtype]
    assert distance(out, modulated(residual, shift, scale, *norm)) < BOUNDS[dtype]
    residual, out = launch(FUSED.add_norm, x, branch, *norm)
    assert distance(residual, x.double() + branch) < BOUNDS[dtype]
    assert distance(out, normed(residual, *norm)) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "width", "rms"),
    [(1, 17, False), (31, 17, True), (33, 17, False), (2, 1152, False), (2, 3072, True)],
)
def test_norms_at_the_edges(triton_device, sentinels, dtype, tokens, width, rms):
    check_norms(triton_device, dtype, 1, tokens, width, affine=False, rms=rms)


@quick
@given(
    st.sampled_from(DTYPES),
    st.integers(1, 3),
    st.integers(1, 5),
    st.integers(4, 300),
    st.booleans(),
    st.booleans(),
)
def test_norms_on_any_shape(triton_device, sentinels, dtype, batch, tokens, width, affine, rms):
    check_norms(triton_device, dtype, batch, tokens, width, affine, rms)


@quick
@given(st.sampled_from(DTYPES), st.integers(4, 300), st.sampled_from([0.0, 1.0]), st.booleans())
def test_a_branch_with_its_own_norm_and_scale(triton_device, sentinels, dtype, width, offset, rms):
    x, branch = random(triton_device, dtype, 2, 2, 3, width)
    weight, own = random(triton_device, dtype, 2, width)
    total = x.double() + 0.3 * normed(branch, eps=0.01, rms=True) * (own.double() + offset)
    of_branch = own, offset, 0.3
    for run in FUSED.add_norm.launcher, PLAIN.add_norm:
        residual, out = run(x, branch, weight, None, 0.01, rms, *of_branch)
        assert distance(residual, total) < BOUNDS[dtype]
        expected = normed(residual, eps=0.01, rms=rms) * (weight.double() + offset)
        assert distance(out, expected) < BOUNDS[dtype]
    added = launch(FUSED.gated_add, x, branch, None, None, None, own, 0.01, offset, 0.3)
    assert distance(added, total) < BOUNDS[dtype]


@pytest.mark.parametrize("rms", [False, True])
def test_the_references_of_the_norms(device, rms):
    x, branch = random(device, torch.float32, 2, 2, 3, 16) + 1
    shift, scale, weights = random(device, torch.float32, 3, 2, 16)
    norm = *weights, 0.01, rms
    out = PLAIN.adaptive_norm(x, shift, scale, *norm)
    assert distance(out, modulated(x, shift, scale, *norm)) < 2e-6
    assert distance(PLAIN.add_norm(x, branch, *norm)[1], normed(x + branch, *norm)) < 2e-6


def test_norms_stay_accurate_when_the_mean_is_large(triton_device):
    x = random(triton_device, torch.float32, 1, 2, 64) + 1000
    shift, scale = random(triton_device, torch.float32, 2, 1, 64)
    out = launch(FUSED.adaptive_norm, x, shift, scale, None, None, 1e-6)
    assert distance(out, modulated(x, shift, scale)) < 2e-4

    x = image(triton_device, torch.float32, 1, 8, 6, 6) + 1000
    weight, bias = random(triton_device, torch.float32, 2, 8)
    out = launch(FUSED.group_norm_silu, x, None, weight, bias, 2, 1e-6)
    assert distance(out, group_normed(x, None, weight, bias, 2)) < 2e-4


def test_squares_past_the_float16_range_stay_finite(triton_device):
    x = random(triton_device, torch.float16, 1, 2, 64) * 10000
    shift, scale = random(triton_device, torch.float16, 2, 1, 64)
    out = launch(FUSED.adaptive_norm, x, shift, scale, None, None, 1e-6)
    assert distance(out, modulated(x, shift, scale)) < BOUNDS[torch.float16]

    query, key, value = random(triton_device, torch.float16, 3, 1, 128, 1, 16)
    out = launch(FUSED.attention, query * 300, key * 300, value)
    assert distance(out, attended(query * 300, key * 300, value)) < BOUNDS[torch.float16]


def test_offsets_past_two_to_the_31(triton_device):
    stride = 2**30 + 16
    memory = torch.empty(2 * stride + 4096, dtype=torch.float16, device=triton_device)  # Untouched.
    x = memory.as_strided((3, 128, 32), (stride, 32, 1)).normal_()
    shift, scale = random(triton_device, torch.float16, 2, 3, 32)
    out = launch(FUSED.adaptive_norm, x, shift, scale, None, None, 1e-6)
    assert distance(out, modulated(x, shift, scale)) < BOUNDS[torch.float16]
    heads = x.unflatten(-1, (2, 16))
    out = launch(FUSED.attention, heads, heads, heads)
    assert distance(out, attended(heads, heads, heads)) < BOUNDS[torch.float16]


@pytest.mark.gpu
def test_images_past_two_to_the_31_elements():
    x = torch.empty(17, 1024, 1024, 128, dtype=torch.float16, device="cuda").permute(0, 3, 1, 2)
    x[-1:].normal_()
    weight, bias = random("cuda", torch.float16, 2, 128)
    out = launch(FUSED.group_norm_silu, x, None, weight, bias, 32, 1e-6)[-1:]
    assert distance(out, group_normed(x[-1:], None, weight, bias, 32)) < BOUNDS[torch.float16]
    out = launch(FUSED.bias_residual, x, bias, None)[-1:]
    assert distance(out, x[-1:].double() + bias[:, None, None]) < BOUNDS[torch.float16]


def check_attention(device, dtype, batch, tokens, heads, head_size):
    torch.manual_seed(tokens)
    packed = random(device, dtype, batch, tokens, 3, heads, head_size).unbind(2)
    assert distance(launch(FUSED.attention, *packed), attended(*packed)) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("head_size", range(16, 129, 8))
@pytest.mark.parametrize("tall_rows", [0, 2**16], ids=["tall tiles", "square tiles"])
def test_attention_for_every_supported_head(
    triton_device, sentinels, monkeypatch, dtype, head_size, tall_rows
):
    monkeypatch.setattr(optpipe.kernels.attention.flash_attention, "TALL_TILE_ROWS", tall_rows)
    # A compiler can fail on one shape alone, so a GPU checks each that `supports` admits.
    for tokens in range(128, (MAX_TOKENS if triton_device == "cuda" else 128) + 1, 64):
        check_attention(triton_device, dtype, 1, tokens, 2, head_size)


@pytest.mark.parametrize(
    ("tokens", "head_size"), [(1, 17), (31, 24), (33, 72), (64, 72), (128, 65)]
)
def test_attention_at_the_edges_goes_to_pytorch(triton_device, tokens, head_size):
    packed = random(triton_device, torch.float16, 2, tokens, 3, 2, head_size).unbind(2)
    assert not FUSED.attention.supports(*packed)
    assert distance(FUSED.attention(*packed), attended(*packed)) < BOUNDS[torch.float16]


@quick
@given(st.integers(1, 3), st.integers(2, 4), st.integers(1, 3), st.sampled_from([64, 72]))
def test_attention_on_any_shape(triton_device, sentinels, batch, tiles, pairs, head_size):
    check_attention(triton_device, torch.float16, batch, 64 * tiles, 2 * pairs, head_size)


def check_image_kernels(device, dtype, batch, groups, group_size, height, width, optional):
    torch.manual_seed(height)
    x, skip = (image(device, dtype, batch, groups * group_size, height, width) for _ in range(2))
    offset, weight, bias = random(device, dtype, 3, groups * group_size)
    offset, skip = (offset, skip) if optional else (None, None)
    out = launch(FUSED.group_norm_silu, x, offset, weight, bias, groups, 1e-6)
    assert distance(out, group_normed(x, offset, weight, bias, groups)) < BOUNDS[dtype]
    expected = x.double() + bias[:, None, None] + (skip if optional else 0)
    assert distance(launch(FUSED.bias_residual, x, bias, skip), expected) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("groups", "height"), [(1, 1), (1, 31), (9, 33)])
def test_image_kernels_at_the_edges(triton_device, sentinels, dtype, groups, height):
    check_image_kernels(triton_device, dtype, 2, groups, 17, height, 1, optional=True)


def test_group_norm_sums_a_large_image_in_several_passes(triton_device, monkeypatch):
    monkeypatch.setattr("optpipe.kernels.group_norm.CHUNKS", 2)
    check_image_kernels(triton_device, torch.float32, 1, 2, 4, 13, 23, optional=True)


@quick
@given(st.integers(1, 2), st.integers(1, 4), st.integers(2, 40), st.integers(2, 9), st.booleans())
def test_image_kernels_on_any_shape(triton_device, sentinels, batch, groups, size, side, optional):
    check_image_kernels(triton_device, torch.float32, batch, groups, size, side, side + 1, optional)


def check_unet_norm(device, dtype, batch, groups, group_size, side):
    x = image(device, dtype, batch, groups * group_size, side, side + 1)
    weight, bias = random(device, dtype, 2, x.shape[1])
    norm = x, random(device, dtype, *x.shape[:2]), weight, bias, groups
    expected = group_normed(*norm, activation=torch.clone)
    assert distance(launch(FUSED.group_norm, *norm, 1e-6), expected) < BOUNDS[dtype]


@pytest.mark.parametrize("channels", [128, 256, 384, 512, 320, 640, 960, 1280, 1920, 2560])
def test_group_norm_at_the_widths_of_unets(triton_device, sentinels, channels):
    """The interpreter is slow, so it gets two groups of the real size."""
    groups, side = (32, 48) if triton_device == "cuda" else (2, 2)
    check_unet_norm(triton_device, torch.float16, 2, groups, channels // 32, side)


@quick
@given(st.integers(1, 3), st.integers(1, 2), st.integers(2, 128), st.integers(2, 7))
def test_group_norm_with_an_offset_for_each_image(
    triton_device, sentinels, batch, groups, size, side
):
    check_unet_norm(triton_device, torch.float32, batch, groups, size, side)


@pytest.mark.parametrize(("channels", "offsets"), [(129, 2), (8, 1)])
def test_wider_groups_and_broadcast_offsets_go_to_the_reference(triton_device, channels, offsets):
    x = image(triton_device, torch.float32, 2, channels, 3, 3)
    weight, bias = random(triton_device, torch.float32, 2, channels)
    norm = x, random(triton_device, torch.float32, offsets, channels), weight, bias, 1
    assert not FUSED.group_norm_silu.supports(*norm, 1e-6)
    assert distance(FUSED.group_norm_silu(*norm, 1e-6), group_normed(*norm)) < 2e-6


@quick
@given(st.sampled_from(DTYPES), st.integers(1, 2), st.integers(1, 3), st.integers(5, 2600))
@example(torch.float32, 2, 3, 1025)
def test_geglu_on_any_shape(triton_device, sentinels, dtype, batch, tokens, width):
    up, gate = (3 * random(triton_device, dtype, batch, tokens, 2 * width)).chunk(2, dim=-1)
    expected = functional.gelu(gate.double()) * up
    assert distance(launch(FUSED.geglu, gate, up), expected) < BOUNDS[dtype]
    expected = functional.gelu(gate.double(), approximate="tanh") * up
    assert distance(launch(FUSED.tanh_geglu, gate, up), expected) < BOUNDS[dtype]


def test_linear_gelu_is_the_tanh_form(device):
    x, weight = random(device, torch.float32, 2, 5, 32), random(device, torch.float32, 64, 32) / 4
    bias = random(device, torch.float32, 64)
    expected = functional.gelu(x.double() @ weight.double().T + bias, approximate="tanh")
    assert distance(FUSED.linear_gelu(x, weight, bias), expected) < 2e-5  # The erf form: 1e-4.


def test_layouts_that_a_kernel_cannot_read_go_to_its_reference(triton_device):
    x = random(triton_device, torch.float32, 2, 16, 3).transpose(1, 2)
    shift, scale = random(triton_device, torch.float32, 2, 2, 16)
    arguments = x, shift, scale, None, None, 1e-6
    assert not FUSED.adaptive_norm.supports(*arguments)
    assert distance(FUSED.adaptive_norm(*arguments), modulated(x, shift, scale)) < 2e-6


def test_kernels_can_be_exported(device):
    class Block(torch.nn.Module):
        def forward(self, x, gate):
            return FUSED.gated_adaptive_norm(x, x, gate, gate, gate, None, None, 1e-6)[1]

    x, gate = random(device, torch.float32, 2, 3, 16), random(device, torch.float32, 2, 16)
    exported = torch.export.export(Block(), (x, gate), strict=True)
    assert "optpipe.gated_adaptive_norm" in str(exported.graph)
    expected = PLAIN.gated_adaptive_norm(x, x, gate, gate, gate, None, None, 1e-6)[1]
    assert distance(exported.module()(x, gate), expected) < 2e-6


@pytest.mark.sweep
def test_kernels_compile_for_ampere_and_hopper():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("bytes of machine code") == 2 * 34 + 2
