"""The fused blocks of FLUX.2, Z-Image, Qwen-Image and Wan, against stock."""

import pytest
import torch

import optpipe
from optpipe.kernels.dispatch import Kernel
from tests.conftest import needs_fp8
from tests.support.block_variants import VARIANTS, build, denoise
from tests.support.calls import FP8_BOUND, assert_agrees, distance

FUSED = {"rules": ["concat_qkv", "fuse_kernels"]}
HALVES = [torch.float16, torch.bfloat16] if torch.cuda.is_available() else [torch.float16]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_equations_are_stocks(device, variant):
    model = build(variant, device)
    expected = denoise(variant, model)
    with optpipe.optimize(model, "auto", strict=True) as applied:
        assert applied.report["simplify_blocks"].sites
        assert_agrees(denoise(variant, model), expected, 2e-5)
    assert torch.equal(denoise(variant, model), expected)


def test_one_timestep_serves_a_batch_with_reference_images(device, monkeypatch):
    name, config, call = VARIANTS["Z-Image Omni"]
    monkeypatch.setitem(VARIANTS, "one", (name, config, lambda d: call(d) | {"t": d.time(1)[:1]}))
    test_the_equations_are_stocks(device, "one")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kernels_take_every_call_and_are_as_exact_as_stock(
    triton_device, monkeypatch, variant, dtype
):
    exact = denoise(variant, build(variant, triton_device))
    model = build(variant, triton_device, dtype)
    stock = denoise(variant, model, dtype)
    taken, dispatch = {}, Kernel._dispatch

    def noting(kernel, *args):
        taken[kernel.name] = taken.get(kernel.name, True) and kernel.supports(*args)
        return dispatch(kernel, *args)

    monkeypatch.setattr(Kernel, "_dispatch", noting)
    with optpipe.optimize(model, FUSED, strict=True):
        ours = denoise(variant, model, dtype)
    taken.pop("attention", None)  # It leaves most lengths to PyTorch.
    assert {"rotary", "gated_add"} <= taken.keys()
    assert all(taken.values())
    assert ours.dtype == stock.dtype
    assert distance(ours, exact) < 1.25 * distance(stock, exact)


@needs_fp8
@pytest.mark.parametrize("variant", VARIANTS)
def test_fp8_is_near_stock(device, variant):
    model = build(variant, device, torch.bfloat16)
    expected = denoise(variant, model, torch.bfloat16)
    quantize = {"quantize": {"exclude_sensitive": False, "exclude": ["time|t_embedder"]}}
    with optpipe.optimize(model, {"rules": [*FUSED["rules"], quantize]}, strict=True):
        assert 0.005 < distance(denoise(variant, model, torch.bfloat16), expected) < 2 * FP8_BOUND


def test_one_latent_serves_two_rows_of_timesteps(device, monkeypatch):
    def one_latent(d):
        given = call(d)
        return given | {"hidden_states": given["hidden_states"][:1]}

    name, config, call = VARIANTS["Wan, a timestep for each token"]
    monkeypatch.setitem(VARIANTS, "one", (name, config, one_latent))
    expected = denoise("one", model := build("one", device))
    optpipe.optimize(model, "auto")
    assert_agrees(denoise("one", model), expected)
