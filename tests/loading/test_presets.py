"""The `random:` models whose own forward runs."""

from dataclasses import replace

import pytest
import torch

import optpipe
from optpipe.families.registry import presets
from optpipe.loading import load_source, resolve
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.presets import sample, shrink

FUSED_BLOCKS = "Flux2", "ZImage", "QwenImage", "Wan"
NAMES = [
    name
    for name, family, _ in presets()
    if family.name in FUSED_BLOCKS or (family.prompt and not family.fused)
]


@pytest.fixture
def shrunk(monkeypatch, name):
    return shrink(monkeypatch, name)


@pytest.mark.parametrize(
    ("name", "billions", "vae_millions"),
    [
        ("flux2-klein-4b", 3.88, 84),
        ("z-image-turbo", 6.15, 84),
        ("qwen-image", 20.43, 127),
        ("wan-1.3b", 1.42, 127),
        ("wan-a14b", 14.29, 127),
        ("sana-1.6b", 1.6, 312),
        ("cogview4-6b", 6.37, 406),
    ],
)
def test_the_sizes_are_the_published_ones(name, billions, vae_millions):
    source, options = resolve(f"random:{name}", device="cpu")
    pipe = load_source(source, replace(options, device=torch.device("meta")))
    assert round(pipe.transformer.num_parameters() / 1e9, 2) == billions
    assert round(pipe.vae.num_parameters() / 1e6) == vae_millions


@pytest.mark.parametrize("name", NAMES)
def test_the_output_is_finite_and_depends_on_the_prompt(shrunk, name, tmp_path):
    pipe = optpipe.load(shrunk, dtype="bfloat16", device="cpu", layers=1)
    cat, dog = sample(pipe, "a cat"), sample(pipe, "a dog")
    assert cat.isfinite().all() and cat.std() > 0.01 and not torch.equal(cat, dog)
    for network in (pipe.transformer, pipe.vae):
        assert all(value.any() for key, value in network.named_parameters() if "bias" not in key)
    pipe.transformer.save_pretrained(tmp_path)
    stock = type(pipe.transformer).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    torch.testing.assert_close(pipe.transformer.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in NAMES if "wan" not in name])
def test_an_image_model_runs_from_the_command_line(cli, shrunk, name):
    unbinned = ("--arg", "use_resolution_binning=false") if "sana" in name else ()
    flags = "--prompt", "a cat", "--layers", 1, "--size", 32, "--steps", 2, "--batch", 2, *unbinned
    for folder, profile in (("stock", "stock"), ("fast", "auto")):
        cli.run("--model", shrunk, *flags, "--profile", profile, "--out", folder)
    cli("diff", "stock", "fast")


@pytest.mark.parametrize("name", ["random:wan-a14b"])
def test_a_second_expert_has_its_own_weights_and_takes_over(shrunk):
    pipe = optpipe.load(shrunk, device="cpu", layers=1)
    first, second = (model.blocks[0].ffn.net[2] for model in (pipe.transformer, pipe.transformer_2))
    assert not torch.equal(first.weight, second.weight)
    both = sample(pipe)
    second.load_state_dict(first.state_dict())
    assert not torch.equal(sample(pipe), both)


def test_both_experts_must_fit(monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 1, "SC_PAGE_SIZE": 2**30}.get)
    with pytest.raises(optpipe.OptpipeError, match="takes 5[34] GiB"):
        optpipe.load("random:wan-a14b", dtype="bfloat16", device="cpu")
