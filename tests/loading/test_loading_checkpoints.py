"""Checkpoint files. The outputs of the authors' code, in tests/data/dit, are the oracle."""

from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import optpipe
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.loading import assert_same_network, images, refused, remapping
from tests.support.models import tiny_pipeline, tiny_transformer, tiny_vae

ORACLE = Path(__file__).parents[1] / "data/dit"
TABLE = "y_embedder.embedding_table.weight"


@pytest.fixture
def original():
    return load_file(ORACLE / "state_dict.safetensors")


@pytest.fixture
def load(tmp_path):
    """Save something as a checkpoint, and load that."""
    tiny_vae().save_pretrained(tmp_path / "vae")

    def save_and_load(content, name="dit.pt", zipped=True, **options):
        path = tmp_path / name
        if name.lower().endswith(".safetensors"):
            save_file(content, path)
        else:
            torch.save(content, path, _use_new_zipfile_serialization=zipped)
        defaults = {"heads": 2, "vae": tmp_path / "vae", "device": "cpu", "dtype": "float32"}
        return optpipe.load(path, **defaults | options)

    return save_and_load


@torch.no_grad()
def assert_matches_the_authors(pipe):
    io = load_file(ORACLE / "io.safetensors", device=str(pipe.device))
    output = pipe.transformer(io["x"], io["t"], io["y"]).sample
    torch.testing.assert_close(output, io["output"], rtol=0, atol=1e-4)

    output = pipe.transformer(io["x"][:2].repeat(2, 1, 1, 1), io["t"], io["y"]).sample
    labelled, null = output[:, :3].chunk(2)
    guided = null + io["cfg_scale"] * (labelled - null)
    output = torch.cat([guided.repeat(2, 1, 1, 1), output[:, 3:]], dim=1)
    torch.testing.assert_close(output, io["output_cfg"], rtol=0, atol=5e-4)


def test_the_oracle_is_reproduced_stock_and_optimized(load, original, device):
    pipe = load(original, device=device)
    assert type(pipe) is diffusers.DiTPipeline
    assert type(pipe.scheduler) is diffusers.DDIMScheduler and not pipe.scheduler.config.clip_sample
    assert_matches_the_authors(pipe)
    stock = images(pipe)
    with optpipe.optimize(pipe, "dit_fast") as applied:
        assert applied.report["simplify_blocks"].status == "applied"
        assert_matches_the_authors(pipe)
        torch.testing.assert_close(images(pipe), stock, rtol=0, atol=2e-3)
    assert_matches_the_authors(pipe)


def test_the_authors_settings_survive_saving(load, original, tmp_path):
    load(original).save_pretrained(tmp_path / "saved")
    for pipe in (load(original), optpipe.load(tmp_path / "saved", device="cpu")):
        modules = list(pipe.transformer.modules())
        assert {m.eps for m in modules if isinstance(m, torch.nn.LayerNorm)} == {1e-6}
        assert_matches_the_authors(pipe)


def test_a_learned_position_table_is_used_and_saved(load, original, tmp_path):
    table = original["pos_embed"] + 1
    load(original | {"pos_embed": table}).save_pretrained(tmp_path / "saved")
    pipe = optpipe.load(tmp_path / "saved", device="cpu")
    assert torch.equal(pipe.transformer.pos_embed.pos_embed, table)
    halved = optpipe.load(tmp_path / "saved", device="cpu", dtype="float16").transformer
    torch.testing.assert_close(halved.pos_embed.pos_embed, table.half(), rtol=0, atol=0)


def test_each_parameter_has_storage_of_its_own(load, original, tmp_path):
    pipe = load(original)
    storages = [p.untyped_storage() for p in pipe.transformer.parameters()]
    assert len({storage.data_ptr() for storage in storages}) == len(storages)
    path = tmp_path / "dit.pt"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_matches_the_authors(pipe)


@pytest.mark.parametrize("name", ["a.pth", "a.BIN", "a.ckpt", "a.safetensors", "é b.SafeTensors"])
def test_every_suffix_works(load, original, name):
    assert_matches_the_authors(load(original, name))


@pytest.mark.parametrize("zipped", [True, False])
def test_training_checkpoints_prefer_ema(load, original, zipped):
    if not zipped and torch.__version__ >= "2.16":
        with refused("format from before 1.6"):
            load(original, zipped=False)
        return
    zeros = {key: torch.zeros_like(value) for key, value in original.items()}
    rest = {"opt": {"state": {}}, "args": Namespace(model="mine", num_classes=1000)}
    assert_matches_the_authors(load({"model": zeros, "ema": original, **rest}, zipped=zipped))
    assert_matches_the_authors(load({"model": original, **rest}, "b.pt", zipped=zipped))


def test_the_users_patterns_run_before_the_preset(load, original):
    wrapped = {f"module.{key}": value for key, value in original.items()}
    with refused("Left over: 'module."):
        load(wrapped)
    for preset in (None, "facebook_dit"):
        profile = remapping(rename={r"^module\.": ""}, preset=preset)
        pipe = load(wrapped, f"{preset}.pt", profile=profile)
        assert_matches_the_authors(pipe)
    sites = optpipe.optimize(pipe, profile).report["remap_keys"].sites
    assert "transformer.transformer_blocks.1.attn1.to_k.bias" in sites


def test_diff_says_that_it_cannot_judge_a_remap(cli, original, tmp_path):
    save_file(original, tmp_path / "dit.safetensors")
    Path("remap.yaml").write_text("rules: [remap_keys: {preset: facebook_dit}]")
    tiny_vae().save_pretrained("vae")
    flags = "--model", tmp_path / "dit.safetensors", "--heads", 2, "--vae", "vae", "--label", 1
    assert "nothing about the remap" in cli.run(*flags, "--profile", "remap.yaml", "--check").out
    assert "remap" not in str(cli.run("--check", "--json").json["gate"]["diff"]["notes"])


def test_the_preset_serves_folders_too(original, tmp_path):
    tiny_pipeline().save_pretrained(tmp_path)
    save_file(original, tmp_path / "transformer/diffusion_pytorch_model.safetensors")
    pipe = optpipe.load(tmp_path, profile=remapping(preset="facebook_dit"), device="cpu")
    assert_matches_the_authors(pipe)


def test_diffusers_keys_keep_diffusers_settings(load, tmp_path):
    stock = tiny_pipeline()
    content = {"model": stock.transformer.state_dict(), "args": {"image_size": 64}}
    assert torch.equal(images(load(content)), images(stock))
    stock.save_pretrained(tmp_path / "saved")
    path = tmp_path / "saved/transformer/diffusion_pytorch_model.safetensors"
    pipe = optpipe.load(path, vae=tmp_path / "saved", device="cpu")
    assert torch.equal(images(pipe), images(stock))


def test_where_heads_come_from(load, original):
    def heads(content, name, heads=None):
        return load(content, name, heads=heads).transformer.config.num_attention_heads

    with_args = {"ema": original, "args": Namespace(model="DiT-B/2")}
    assert heads(with_args, "args.pt") == 12
    assert heads(with_args, "stated.pt", heads=3) == 3
    with torch.device("meta"):
        small = diffusers.DiTTransformer2DModel(2, 192, num_layers=12).state_dict()
    zeros = {key: torch.zeros(()).expand(value.shape) for key, value in small.items()}
    assert heads(zeros, "small.pt") == 6
    with refused("Pass heads=N (--heads N)"):
        heads(original, "unknown.pt")
    with refused("5 heads do not divide"):
        heads(original, "five.pt", heads=5)


def test_a_small_label_table_keeps_its_null_row(load, original):
    ten_classes = original | {TABLE: torch.cat([original[TABLE][:10], original[TABLE][-1:]])}
    assert torch.equal(images(load(ten_classes, "ten.pt")), images(load(original)))


@pytest.mark.parametrize(("args", "flavour"), [(None, "ema"), (Namespace(vae="mse"), "mse")])
def test_the_default_vae(load, original, hub_cache, tmp_path, args, flavour):
    with refused("Name another with vae= (--vae)"):
        load({"ema": original, "args": args}, "first.pt", vae=None)
    tiny_vae(seed=7).save_pretrained(tmp_path / flavour)
    hub_cache(f"stabilityai/sd-vae-ft-{flavour}", tmp_path / flavour)
    assert_same_network(load({"ema": original, "args": args}, vae=None).vae, tiny_vae(seed=7))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({TABLE: torch.zeros(1002, 48)}, "has 1001 classes. The limit is 1000"),
        ({TABLE: torch.zeros(1000, 48)}, "no row for the null label"),
        ({"blocks.1.mlp.fc2.bias": None}, "Missing: 'transformer_blocks.1.ff.net.2.bias'"),
        ({"x_embedder.proj.weight": None}, "Missing: 'pos_embed.proj.weight'"),
        ({"x_embedder.proj.weight": torch.zeros(48, 16)}, "a DiT's has 4 dimensions"),
        ({"blocks.0.mlp.fc1.bias": torch.zeros(96)}, "ff.net.0.proj.bias is [96], not [192]"),
        ({"blocks.999999.mlp.fc1.bias": torch.zeros(1)}, "the limit is 1000"),
        ({"pos_embed": torch.zeros(1, 17, 48)}, "is [1, 17, 48], not [1, 16, 48]"),
        ({"final_layer.linear.weight": torch.zeros(20, 48)}, "gives 5 channels"),
        ({"proj_out_2.bias": torch.zeros(32)}, "both final_layer.linear.bias and proj_out_2.bias"),
        ({"epoch": 3}, "no tensor is at 'epoch'"),
        ({"rate": Fraction(1, 2)}, "holds a Python object (fractions.Fraction)"),
    ],
)
def test_checkpoints_that_do_not_fit_are_explained(load, original, change, message):
    with refused(message):
        load({key: value for key, value in (original | change).items() if value is not None})


@pytest.mark.parametrize(
    "key",
    [
        "model.diffusion_model.input_blocks.0.0.weight",  # Stable Diffusion
        "double_blocks.0.img_attn.qkv.weight",  # FLUX
        "blocks.0.attn.qkv.weight",  # PixArt, whose blocks are named as DiT's are
        "layers.0.feed_forward.w1.weight",  # Llama and Lumina, named as Large-DiT's are
    ],
)
def test_a_file_of_another_architecture_is_called_that(load, key):
    with refused("holds another architecture than a DiT or a Large-DiT"):
        load({key: torch.zeros(4, 4)}, "other.safetensors")


def test_a_diffusers_file_gets_no_borrowed_embedders(load):
    weights = tiny_transformer().state_dict()
    with refused("Missing: 'transformer_blocks.1.norm1.emb."):
        load({key: value for key, value in weights.items() if ".1.norm1.emb." not in key})


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("kept_bytes", [0, 5000])
def test_truncated_files_are_explained(load, original, tmp_path, name, kept_bytes):
    load(original, name)
    (tmp_path / f"cut-{name}").write_bytes((tmp_path / name).read_bytes()[:kept_bytes])
    with refused("is damaged"):
        optpipe.load(tmp_path / f"cut-{name}")
