"""The decoders of Wan, Qwen-Image and FLUX.2, against stock."""

import copy
import gc
import weakref
from contextlib import nullcontext

import diffusers
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import optpipe
from optpipe.families.vae.fused import double_size
from optpipe.kernels import FUSED
from tests.support.calls import assert_agrees, count_calls, distance
from tests.support.models import randomize, tiny_pipeline

PROFILE = {"rules": ["fuse_kernels"]}
SMALL = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
SMALL["temperal_downsample"] = [True, True]
RESIDUAL = {"is_residual": True, "decoder_base_dim": 6, "temperal_downsample": [False, True]}
PATCHES = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 8}
VAES = {
    "wan-2.1": ("AutoencoderKLWan", {"scale_factor_spatial": 4}, 4),
    "wan-2.2": ("AutoencoderKLWan", RESIDUAL | PATCHES, 4),
    "qwen-image": ("AutoencoderKLQwenImage", {}, 3),
    "qwen-image-2.1": ("AutoencoderKLQwenImage21", RESIDUAL | {"scale_factor_spatial": 4}, 1),
}
every_vae = pytest.mark.parametrize("name", VAES)


@pytest.fixture(autouse=True)
def without_gradients_or_tf32():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def build(name="wan-2.1", device="cpu", batch=1, size=(3, 5)):
    kind, config, frames = VAES[name]
    vae = randomize(getattr(diffusers, kind)(**SMALL | config))
    vae.decoder.conv_out.weight /= 4  # Or the clamp would hide much of the output.
    latents = torch.randn(batch, 4, frames, *size, generator=torch.Generator().manual_seed(1))
    return vae.to(device), latents.to(device)


def decode(vae, latents):
    # On CUDA, stock's attention to a single pixel has a stride that the fast backends refuse.
    with sdpa_kernel(SDPBackend.MATH) if latents.shape[3:] == (1, 1) else nullcontext():
        return vae.decode(latents.to(vae.dtype)).sample


@every_vae
@pytest.mark.parametrize("use", ["batch", "slicing", "tiling", "one pixel"])
def test_it_decodes_as_stock_does(device, name, use):
    vae, latents = build(name, device, batch=2, size=(1, 1) if use == "one pixel" else (3, 5))
    if use == "slicing":
        vae.enable_slicing()
    if use == "tiling":  # The last tile is 1 x 2: see `decode`.
        vae.enable_tiling(*(n * vae.spatial_compression_ratio for n in (3, 4, 2, 3)))
    stock = decode(vae, latents)
    with optpipe.optimize(vae, PROFILE, strict=True) as applied:
        for _ in range(2):
            assert_agrees(ours := decode(vae, latents), stock, 1e-5)
        assert ours.is_contiguous()
        assert applied.report["fuse_kernels"].sites == ("model.decoder",)
        assert not applied.stats.fallbacks
    assert torch.equal(decode(vae, latents), stock)


def test_every_norm_of_a_clip_runs_on_the_kernel(triton_device, monkeypatch):
    vae, latents = build("wan-2.2", triton_device, size=(1, 2))
    stock = decode(vae, latents[:, :, :3])
    launches = count_calls(monkeypatch, FUSED.causal_norm, "launcher")
    with optpipe.optimize(vae, PROFILE, strict=True) as applied:
        assert_agrees(decode(vae, latents[:, :, :3]), stock, 1e-5)
        assert not applied.stats.fallbacks
    assert len(launches) == 3 * 17


@every_vae
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_after_a_cast_it_is_as_accurate_as_stock(device, name, dtype):
    vae, latents = build(name, device)
    vae.decoder.conv_in.weight *= 500  # The squares of its results overflow float16.
    exact, stock = decode(vae, latents), decode(copy.deepcopy(vae).to(dtype), latents)
    with optpipe.optimize(vae, PROFILE, strict=True) as applied:
        ours = decode(vae.to(dtype), latents)
        assert not applied.stats.fallbacks
    assert ours.dtype == dtype
    assert distance(ours, exact) < 1.25 * distance(stock, exact)


@pytest.mark.parametrize("name", ["wan-2.1", "wan-2.2"])
@pytest.mark.parametrize("chunks", [(1, 1, 1, 1), (2, 2), (1, 3)], ids=str)
@pytest.mark.parametrize("ours_first", [0, 1])
def test_a_stream_may_pass_between_stock_and_fused(name, chunks, ours_first):
    vae, latents = build(name)
    twin = copy.deepcopy(vae)
    if name == "wan-2.2" and chunks[0] > 1:
        chunks = 1, 2, 1  # Stock's shortcut takes one frame first.

    def stream(*decoders):
        cache, frames = [None] * 40, []
        for i, chunk in enumerate(latents.split(chunks, dim=2)):
            frames.append(decoders[(i + ours_first) % 2](chunk, cache, [0], first_chunk=i == 0))
        return torch.cat(frames, dim=2)

    stock = stream(twin.decoder, twin.decoder)
    with optpipe.optimize(vae, PROFILE, strict=True):
        assert_agrees(stream(twin.decoder, vae.decoder), stock, 1e-5)


def test_a_user_may_compile_the_fused_decoder():
    vae, latents = build()
    stock = decode(vae, latents[:, :, :2])
    with optpipe.optimize(vae, PROFILE, strict=True):
        vae.decoder.compile(backend="aot_eager")
        assert_agrees(decode(vae, latents[:, :, :2]), stock, 1e-5)


def test_an_adapter_on_an_upsampler_stays_fused():
    peft = pytest.importorskip("peft")
    vae, latents = build()
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["resample.1"]), vae)
    stock = decode(randomize(vae), latents)
    with optpipe.optimize(vae, PROFILE, strict=True) as applied:
        assert applied.report["fuse_kernels"].sites
        assert_agrees(decode(vae, latents), stock, 1e-5)


def test_a_decoder_called_with_no_cache():
    vae, latents = build()
    stock = vae.decoder(latents)
    with optpipe.optimize(vae, PROFILE, strict=True):
        assert_agrees(vae.decoder(latents), stock, 1e-5)


@every_vae
def test_copies_saving_encoding_and_new_weights(name, tmp_path):
    vae, latents = build(name)
    stock, strides = decode(vae, latents), [p.stride() for p in vae.parameters()]
    encoded = vae.encode(stock).latent_dist.mean
    other = randomize(copy.deepcopy(vae), seed=5)
    with optpipe.optimize(vae, PROFILE, strict=True):
        decode(vae, latents)
        assert torch.equal(vae.encode(stock).latent_dist.mean, encoded)
        assert_agrees(decode(copy.deepcopy(vae), latents), stock, 1e-5)
        vae.save_pretrained(tmp_path)
        assert_agrees(decode(type(vae).from_pretrained(tmp_path), latents), stock, 1e-5)
        vae.load_state_dict(other.state_dict())
        assert_agrees(decode(vae, latents), decode(other, latents), 1e-5)
    assert [p.stride() for p in vae.parameters()] == strides


def test_nothing_outlives_a_call(monkeypatch):
    vae, latents = build()
    made, reference = [], FUSED.causal_norm.reference

    def watched(*args):
        results = reference(*args)
        made.extend(weakref.ref(result.untyped_storage()) for result in results)
        return results

    monkeypatch.setattr(FUSED.causal_norm, "reference", watched)
    with optpipe.optimize(vae, PROFILE, strict=True):
        decode(vae, latents)
        gc.collect()
        assert made
        assert not any(storage() is not None for storage in made)


@pytest.mark.parametrize("offload_first", [False, True])
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_offloading_in_either_order(level, offload_first, tmp_path):
    vae, latents = build("wan-2.2")
    stock, cpu = decode(vae, latents), torch.device("cpu")
    steps = [
        lambda: optpipe.optimize(vae, "auto"),
        lambda: vae.enable_group_offload(cpu, cpu, level, 1, offload_to_disk_path=str(tmp_path)),
    ]
    for step in steps[:: -1 if offload_first else 1]:
        step()
    for _ in range(2):
        assert_agrees(decode(vae, latents), stock, 1e-5)


CHANGES = {
    "activation": lambda d: setattr(d.up_blocks[1].resnets[0], "nonlinearity", nn.ReLU()),
    "norm": lambda d: setattr(d, "norm_out", nn.Identity()),
    "norm's bias": lambda d: setattr(d.norm_out, "bias", 0.5),
    "no bias": lambda d: setattr(d.conv_in, "bias", None),
    "bilinear": lambda d: setattr(d.up_blocks[0].upsamplers[0].resample[0], "mode", "bilinear"),
    "padding": lambda d: setattr(d.conv_in, "_padding", (2, 0, 1, 1, 2, 0)),
    "hook": lambda d: d.mid_block.register_forward_hook(lambda module, args, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_decoder_runs_the_stock_pass(change):
    (vae, latents), (twin, _) = build(), build()
    with optpipe.optimize(vae, PROFILE) as applied:
        for each in (vae, twin):
            CHANGES[change](each.decoder)
        assert_agrees(decode(vae, latents), decode(twin, latents), 1e-5)
        assert applied.stats.fallbacks


@every_vae
def test_a_decoder_that_fills_a_frame_cache_gets_no_graph(device, name):
    pipe = tiny_pipeline().to(device)
    pipe.vae, latents = build(name, device)
    stock = decode(pipe.vae, latents)
    with optpipe.optimize(pipe, "auto", strict=True) as applied:
        assert "vae.decoder" in applied.report["fuse_kernels"].sites
        assert applied.report["cuda_graph"].sites == ("transformer",)
        assert_agrees(decode(pipe.vae, latents), stock, 1e-5)
        assert not applied.stats.fallbacks


def test_flux2_has_the_fused_image_decoder(device):
    widths = {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (4, 8, 8, 16)}
    vae = diffusers.AutoencoderKLFlux2(**widths, layers_per_block=1, norm_num_groups=2)
    latents = torch.randn(1, 32, 2, 3, generator=torch.Generator().manual_seed(1)).to(device)
    stock = decode(randomize(vae).to(device), latents)
    with optpipe.optimize(vae, PROFILE, strict=True) as applied:
        assert applied.report["fuse_kernels"].sites == ("model.decoder",)
        assert_agrees(decode(vae, latents), stock)
        assert not applied.stats.fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 4, 1, 1), (2, 6, 2, 3), (1, 8, 3, 1)], ids=str)
def test_pixels_of_any_width_are_doubled(device, dtype, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    assert torch.equal(double_size(x), nn.functional.interpolate(x, scale_factor=2))


def test_a_fallback_gives_stocks_layout():
    vae, latents = build(batch=2)
    with torch.enable_grad():
        expected = decode(vae, latents)
        optpipe.optimize(vae, PROFILE)
        assert decode(vae, latents).stride() == expected.stride()
