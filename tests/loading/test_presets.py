"""The `random:` models that have no fused forward."""

from dataclasses import replace

import pytest
import torch

import optpipe
from optpipe.loading import load_source, resolve
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.loading.text_to_image import ARCHITECTURES
from tests.support.cli_harness import cli_fixture  # noqa: F401

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
KL = {"block_out_channels": [8] * 4, "norm_num_groups": 4, "layers_per_block": 1}
CAUSAL = {"base_dim": 4, "num_res_blocks": 1}
DC = {
    f"{half}_{setting}": value
    for half in ("encoder", "decoder")
    for setting, value in (("block_out_channels", [32] * 6), ("layers_per_block", [1] * 6))
}
TINY = {
    "flux2-klein-4b": (HEADS | {"joint_attention_dim": 24, "axes_dims_rope": [4] * 4}, KL),
    "z-image-turbo": (
        {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 24, "axes_dims": [8, 4, 4]},
        KL,
    ),
    "qwen-image": (HEADS | {"joint_attention_dim": 24, "axes_dims_rope": [8, 4, 4]}, CAUSAL),
    "wan-1.3b": (HEADS | {"text_dim": 24, "ffn_dim": 64}, CAUSAL),
    "sana-1.6b": (
        HEADS
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
        | {"cross_attention_dim": 32, "caption_channels": 24},
        DC,
    ),
    "cogview4-6b": (HEADS | {"text_embed_dim": 24, "time_embed_dim": 16}, KL),
}
CALLS = {"wan-1.3b": {"num_frames": 5}, "sana-1.6b": {"use_resolution_binning": False}}


@pytest.fixture
def shrunk(monkeypatch, name):
    source = f"random:{name}"
    full, (denoiser, vae) = ARCHITECTURES[source], TINY[name]
    tiny = replace(
        full,
        denoiser=(full.denoiser[0], full.denoiser[1] | denoiser),
        vae=(full.vae[0], full.vae[1] | vae),
    )
    monkeypatch.setitem(ARCHITECTURES, source, tiny)
    return source


@pytest.mark.parametrize(
    ("name", "billions", "vae_millions"),
    [
        ("flux2-klein-4b", 3.88, 84),
        ("z-image-turbo", 6.15, 84),
        ("qwen-image", 20.43, 127),
        ("wan-1.3b", 1.42, 127),
        ("sana-1.6b", 1.6, 312),
        ("cogview4-6b", 6.37, 406),
    ],
)
def test_the_sizes_are_the_published_ones(name, billions, vae_millions):
    source, options = resolve(f"random:{name}", device="cpu")
    pipe = load_source(source, replace(options, device=torch.device("meta")))
    assert round(pipe.transformer.num_parameters() / 1e9, 2) == billions
    assert round(pipe.vae.num_parameters() / 1e6) == vae_millions


@pytest.mark.parametrize("name", TINY)
def test_the_output_is_finite_and_depends_on_the_prompt(shrunk, name, tmp_path):
    pipe = optpipe.load(shrunk, dtype="bfloat16", device="cpu", layers=1)
    call = {"height": 32, "width": 32, "num_inference_steps": 2, **CALLS.get(name, {})}
    cat, dog = (
        pipe(
            **seeded_prompt(pipe, [text]), **call, output_type="pt", generator=torch.manual_seed(0)
        )[0]
        for text in ("a cat", "a dog")
    )
    assert cat.isfinite().all() and cat.std() > 0.01 and not torch.equal(cat, dog)
    for network in (pipe.transformer, pipe.vae):
        assert all(value.any() for key, value in network.named_parameters() if "bias" not in key)
    pipe.transformer.save_pretrained(tmp_path)
    stock = type(pipe.transformer).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    torch.testing.assert_close(pipe.transformer.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in TINY if name != "wan-1.3b"])
def test_an_image_model_runs_from_the_command_line(cli, shrunk, name):
    unbinned = ("--arg", "use_resolution_binning=false") if name in CALLS else ()
    flags = "--prompt", "a cat", "--layers", 1, "--size", 32, "--steps", 2, "--batch", 2, *unbinned
    for folder, profile in (("stock", "stock"), ("fast", "auto")):
        cli.run("--model", shrunk, *flags, "--profile", profile, "--out", folder)
    cli("diff", "stock", "fast")
