"""Large-DiT's checkpoints. The outputs of the authors' code, in tests/data, are the oracle."""

from argparse import Namespace
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import optpipe
from optpipe.families.large_dit import FAMILY
from optpipe.models import LargeDiTPipeline
from optpipe.models.large_dit_pipeline import guide
from tests.families.test_large_dit import denoiser_kernels_on
from tests.support.calls import distance, generate
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.loading import (
    remapping,
)
from tests.support.models import tiny_large_dit, tiny_vae

ORACLE = Path(__file__).parents[1] / "data/large_dit"
EMA = "consolidated_ema.00-of-01.pth"


@pytest.fixture
def original():
    return load_file(ORACLE / "state_dict.safetensors")


@pytest.fixture
def folder(tmp_path, original):
    """As the authors' training script leaves it."""
    tiny_vae().save_pretrained(tmp_path / "vae")
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    torch.save(original, folder / EMA)
    torch.save({k: 0 * v for k, v in original.items()}, folder / "consolidated.00-of-01.pth")
    args = Namespace(model="mine_patch2", image_size=64, num_classes=1000, qk_norm=True, vae="ema")
    torch.save(args, folder / "model_args.pth")
    return folder


@pytest.fixture
def load(folder):
    defaults = {"heads": 2, "vae": folder.parent / "vae", "device": "cpu", "dtype": "float32"}
    return lambda source=folder, **options: optpipe.load(source, **defaults | options)


@torch.no_grad()
def assert_matches_the_authors(pipe):
    io = load_file(ORACLE / "io.safetensors", device=str(pipe.device))
    output = pipe.transformer(io["x"], io["t"], io["y"]).sample
    torch.testing.assert_close(output, io["output"], rtol=0, atol=1e-4)
    output = pipe.transformer(io["x"][:2].repeat(2, 1, 1, 1), io["t"], io["y"]).sample
    torch.testing.assert_close(guide(output, io["cfg_scale"]), io["output_cfg"], rtol=0, atol=5e-4)


def test_the_oracle_is_reproduced_stock_and_optimized(load, triton_device):
    pipe = load(device=triton_device)
    assert type(pipe) is LargeDiTPipeline and pipe.transformer.config.sample_size == 8
    model, block = pipe.transformer, pipe.transformer.blocks[0]
    norms = block.attention_norm, block.feed_forward_norm, block.attention.norm_q, model.norm_out
    assert [norm.eps for norm in norms] == [1e-5, 1e-5, 1e-5, 1e-6]  # The oracle barely sees these.
    assert_matches_the_authors(pipe)
    with optpipe.optimize(pipe, denoiser_kernels_on(triton_device), strict=True):
        assert_matches_the_authors(pipe)


def test_a_file_alone_and_prefixed_keys_load(load, folder, original):
    assert load(folder / EMA).transformer.config.sample_size == 8
    path = folder.parent / "mine.pt"
    torch.save({"ema": {f"module.{key}": value for key, value in original.items()}}, path)
    pipe = load(path, profile=remapping(rename={r"^module\.": ""}, preset="large_dit"))
    assert pipe.transformer.config.sample_size == 32
    assert_matches_the_authors(pipe)


def test_saving_round_trips_while_optimized(load, tmp_path):
    pipe, saved = load(), tmp_path / "saved"
    with optpipe.optimize(pipe, "large_dit_fast"):
        pipe.save_pretrained(saved)
    expected = generate(pipe)
    for again in (
        load(saved, heads=None, vae=None),
        load(saved / "transformer/diffusion_pytorch_model.safetensors", heads=None),
        LargeDiTPipeline.from_pretrained(saved),
    ):
        assert type(again) is LargeDiTPipeline
        assert torch.equal(generate(again), expected)


def test_everything_but_the_heads_comes_from_the_shapes(load, tmp_path):
    config = {"num_kv_heads": 1, "qk_norm": False, "out_channels": 4, "num_classes": 7}
    source = tiny_large_dit(patch_size=4, sample_size=32, num_layers=3, **config).transformer
    torch.save(source.state_dict(), tmp_path / "bare.pt")
    found = load(tmp_path / "bare.pt", heads=4).transformer.config
    assert all(found[key] == value for key, value in source.config.items() if key[0] != "_")


def test_a_published_name_gives_the_heads(load, folder):
    source = tiny_large_dit(width=64, num_attention_heads=32).transformer
    torch.save(source.state_dict(), folder / EMA)
    torch.save(Namespace(model="DiT_Llama_3B_patch2", image_size=512), folder / "model_args.pth")
    config = load(heads=None).transformer.config
    assert (config.num_attention_heads, config.sample_size) == (32, 64)


@pytest.mark.parametrize(
    ("name", "content", "heads", "message"),
    [
        ("unrelated", 0, None, "Pass heads=N"),
        ("unrelated", 0, 5, "do not divide"),
        ("unrelated", 0, 16, "heads of an even size"),
        ("model_args.pth", Fraction(1), 2, "could run code"),
        ("model_args.pth", [1], 2, "holds no training arguments"),
        ("model_args.pth", Namespace(model="a_patch3"), 2, "do not fit patches of 3"),
        ("model_args.pth", Namespace(image_size=24), 2, "not whole patches"),
        ("model_args.pth", Namespace(num_classes=1001), 2, "no row for the null label"),
        ("consolidated_ema.00-of-02.pth", 0, 2, "one of 2 model-parallel shards"),
        (EMA, {"layers.0.feed_forward.w1.weight": torch.ones(1)}, 2, "another architecture"),
    ],
)
def test_bad_checkpoints_are_refused(load, folder, name, content, heads, message):
    torch.save(content, folder / name)
    with pytest.raises(optpipe.OptpipeError, match=message):
        load(folder / name if "of-02" in name else folder, heads=heads)


def test_random_models_are_seeded_and_stay_finite(load, monkeypatch, device):
    assert FAMILY.presets["large-dit-7b"].config == {"num_layers": 32, "width": 4096}
    small = replace(FAMILY.presets["large-dit-3b"], config={"num_layers": 1, "width": 64})
    monkeypatch.setitem(FAMILY.presets, "large-dit-3b", small)
    first, second = (load("random:large-dit-3b", heads=None, device=device) for _ in range(2))
    weights = first.transformer.state_dict()
    torch.testing.assert_close(second.transformer.state_dict(), weights, rtol=0, atol=0)
    halved = load("random:large-dit-3b", heads=None, device=device, dtype="float16")
    torch.testing.assert_close(
        halved.transformer.state_dict(), second.transformer.half().state_dict(), rtol=0, atol=0
    )

    expected = generate(first, steps=2)
    assert expected.isfinite().all()
    first.transformer.blocks[0].feed_forward.down_proj.weight.data.zero_()
    assert distance(generate(first, steps=2), expected) > 1e-4  # The gates are open.


def test_run_benchmark_and_diff(cli, folder):
    model = "--model", folder, "--heads", 2, "--vae", folder.parent / "vae"
    flags = "--profile", "large_dit_fast", "--benchmark", "--repeats", 1, "--json"
    record = cli.run(*model, *flags, "--dtype", "bfloat16").json
    assert record["inputs"]["model"]["pipeline"] == "LargeDiTPipeline"
    assert record["inputs"]["labels"] == [207] and record["benchmark"]["stock"]["identical"]
    assert "float32" in cli("diff", "--reference", "float32").out


def test_a_small_label_table_still_has_guidance(cli, tmp_path):
    tiny_large_dit(num_classes=5).save_pretrained(tmp_path / "few")
    cli.run("--model", tmp_path / "few", "--label", 4)
    cli("diff")
    assert "0 to 5" in cli.run("--model", tmp_path / "few", "--label", 6, status=2).err


def test_an_unfinished_download_is_named(load, folder):
    for file in folder.glob("consolidated*"):
        file.unlink()
    with pytest.raises(optpipe.OptpipeError, match=f"no weights beside it.*{EMA}"):
        load()
    (folder / EMA).symlink_to(folder / "gone")
    with pytest.raises(optpipe.OptpipeError, match="link to a file that is gone"):
        load()


def test_arguments_that_hold_an_object_get_their_own_advice(load, folder):
    torch.save(Namespace(data=Path("imagenet")), folder / "model_args.pth")
    with pytest.raises(optpipe.OptpipeError, match="remove it and pass heads=N"):
        load()
