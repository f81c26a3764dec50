"""The causal decoder's norm kernel, against diffusers' own norm in float64."""

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
from hypothesis import given
from hypothesis import strategies as st

from optpipe.kernels import FUSED, PLAIN
from tests.support.calls import distance
from tests.support.kernels import BOUNDS, DTYPES, launch, quick, random


def arguments(device, dtype, shape, past_frames=2, has_skip=True, keep_sum=True):
    batch, _, *image = shape
    x, skip = random(device, dtype, *shape), random(device, dtype, *shape)
    bias, weight = random(device, dtype, shape[-1]), random(device, dtype, shape[-1])
    past = random(device, dtype, batch, past_frames, *image) if past_frames else None
    return [x, bias, skip if has_skip else None, weight, shape[-1] ** 0.5, past, keep_sum]


def check(results, x, bias, skip, weight, scale, past, keep_sum):
    total, windows, last = results
    norm = WanRMS_norm(len(weight), channel_first=False)
    norm.gamma.data = weight.double()
    exact = x.double() + bias + (0 if skip is None else skip)
    past = x[:, :0] if past is None else past
    count, taps = past.shape[1], windows.split(len(weight), dim=-1)
    clip = torch.cat([past, taps[-1]], dim=1)
    assert distance(total, exact) < BOUNDS[x.dtype] if keep_sum else not total.numel()
    assert distance(taps[-1], torch.nn.functional.silu(norm(exact))) < BOUNDS[x.dtype]
    assert torch.equal(torch.stack(taps, dim=-1), clip.unfold(1, count + 1, 1))
    assert torch.equal(last, clip[:, x.shape[1] :])


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("width", "channels"), [(1, 17), (31, 96), (33, 96), (9, 192), (5, 384), (2, 1152)]
)
def test_the_edges_and_the_published_widths(triton_device, dtype, width, channels):
    given = arguments(triton_device, dtype, (1, 1, 1, width, channels))
    check(launch(FUSED.causal_norm, *given), *given)


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("past_frames", [0, 1, 2])
@quick
@given(
    st.tuples(*(st.integers(1, most) for most in (2, 4, 2, 5)), st.integers(2, 200)),
    st.booleans(),
    st.booleans(),
)
def test_any_shape_and_options(triton_device, past_frames, shape, has_skip, keep_sum):
    given = arguments(triton_device, torch.float32, shape, past_frames, has_skip, keep_sum)
    x = given[0].clone()
    check(launch(FUSED.causal_norm, *given), *given)
    check(PLAIN.causal_norm(*given), *given)
    assert torch.equal(given[0], x)


def test_squares_beyond_float16_and_a_pixel_of_zeros(triton_device):
    given = arguments(triton_device, torch.float16, (1, 1, 1, 3, 96), has_skip=False)
    given[0] *= 10000
    given[0][0, 0, 0, 1] = -given[1]
    check(launch(FUSED.causal_norm, *given), *given)


def test_a_layout_that_it_cannot_read_goes_to_the_reference(triton_device):
    given = arguments(triton_device, torch.float32, (1, 2, 3, 3, 8))
    given[5] = given[5].transpose(2, 3)
    assert not FUSED.causal_norm.supports(*given)
    check(FUSED.causal_norm(*given), *given)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x = torch.randn(1, 2, 4096, 2900, 96, dtype=torch.float16, device="cuda")
    _, bias, _, weight, scale, *_ = arguments("cuda", x.dtype, (1, 1, 1, 1, 96))
    total, window, _ = launch(FUSED.causal_norm, x, bias, None, weight, scale, None, True)
    corners = total[:, -1:, -1:], window[:, -1:, -1:], window[:, :0, -1:]
    check(corners, x[:, -1:, -1:], bias, None, weight, scale, None, True)
