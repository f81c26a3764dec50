"""Folders, hub ids, `demo` and `random:`. diffusers' own loader is the oracle."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
import torch

import optpipe
from optpipe.families.dit import FAMILY
from optpipe.loading import canonical_source, is_random
from tests.support.loading import (
    WEIGHTS,
    assert_same_network,
    edit_json,
    edit_weights,
    images,
    load,
    refused,
    remapping,
)
from tests.support.models import randomize, tiny_pipeline, tiny_vae


@pytest.fixture
def folder(tmp_path):
    tiny_pipeline().save_pretrained(tmp_path / "my model")
    return tmp_path / "my model"


@pytest.fixture
def published(tmp_path):
    """The layout of facebook/DiT-XL-2-256."""
    folder = tmp_path / "published"
    tiny_pipeline().save_pretrained(folder, safe_serialization=False)
    edit_json(folder / "transformer/config.json", _class_name="Transformer2DModel")
    edit_json(folder / "transformer/config.json", cross_attention_dim=None, num_vector_embeds=None)
    edit_json(
        folder / "model_index.json",
        transformer=["diffusers", "Transformer2DModel"],
        id2label={"0": "tench, Tinca tinca", "207": "golden retriever"},
    )
    vae = folder / "vae/diffusion_pytorch_model.bin"
    old_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    rename = re.compile("|".join(old_names)).sub
    torch.save({rename(lambda m: old_names[m[0]], k): v for k, v in torch.load(vae).items()}, vae)
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_folder_loads_as_diffusers_loads_it(folder, dtype):
    pipe = load(folder, dtype=dtype)
    stock = diffusers.DiTPipeline.from_pretrained(folder, dtype=dtype)
    assert_same_network(pipe.transformer, stock.transformer)
    assert_same_network(pipe.vae, stock.vae)
    assert torch.equal(images(pipe), images(stock))


def test_the_weights_outlive_their_file(folder):
    pipe = load(folder)
    with (folder / WEIGHTS).open("r+b") as file:
        file.write(bytes((folder / WEIGHTS).stat().st_size))
    assert_same_network(pipe.transformer, tiny_pipeline().transformer)


def test_a_pipeline_of_another_kind_loads_and_is_remapped(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = randomize(diffusers.UNet2DModel(8, block_out_channels=[32], **blocks))
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    assert_same_network(load(tmp_path).unet, unet)
    path = tmp_path / "unet/diffusion_pytorch_model.safetensors"
    edit_weights(path, lambda weights: {f"ema.{key}": value for key, value in weights.items()})
    assert_same_network(load(tmp_path, profile=remapping(rename={r"^ema\.": ""})).unet, unet)
    with refused("has no VAE to replace"):
        load(tmp_path, vae="demo")


@pytest.mark.parametrize("by_hub_id", [False, True])
def test_the_published_layout_works_and_keeps_its_labels(published, hub_cache, tmp_path, by_hub_id):
    hub_cache("facebook/DiT-XL-2-256", published)
    pipe = load("facebook/DiT-XL-2-256" if by_hub_id else published)
    assert type(pipe.transformer) is diffusers.DiTTransformer2DModel
    assert torch.equal(images(pipe), images(tiny_pipeline()))
    pipe.save_pretrained(tmp_path / "again")
    assert load(tmp_path / "again").labels == {
        "Tinca tinca": 0,
        "tench": 0,
        "golden retriever": 207,
    }


def test_loading_is_quiet(published, monkeypatch, caplog, capfd):
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    load(published)
    assert (caplog.messages, capfd.readouterr().err) == ([], "")


def test_configs_may_have_a_bom_and_crlf(folder):
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(images(load(folder)), images(tiny_pipeline()))


def test_defaults_come_from_the_profile_and_then_the_demo(folder, monkeypatch):
    monkeypatch.setenv("OPTPIPE_PROFILE", "not_read_by_load")
    demo = load()
    assert (demo.labels["red circle"], demo.transformer.dtype) == (0, torch.float32)
    profile = {"model": str(folder), "dtype": "bfloat16", "rules": []}
    pipe = load(profile=profile)
    assert (pipe.labels, pipe.transformer.dtype) == ({}, torch.bfloat16)
    pipe = load("DEMO", profile=profile, dtype="Float16")
    assert (pipe.labels, pipe.vae.dtype) == (demo.labels, torch.float16)


def test_vae_overrides_a_folders_own(folder, tmp_path, hub_cache):
    other = tiny_vae(seed=5)
    other.save_pretrained(tmp_path / "other/vae")
    hub_cache("someone/pipeline", tmp_path / "other")
    for vae in (tmp_path / "other", tmp_path / "other/vae", "someone/pipeline"):
        assert_same_network(load(folder, vae=vae).vae, other)
    diffusers.AutoencoderKL(latent_channels=8).save_pretrained(tmp_path / "wide")
    with refused("has 8 latent channels; this model needs 4"):
        load(folder, vae=tmp_path / "wide")
    with refused("which is not a VAE"):
        load(folder, vae=folder / "transformer")


@pytest.mark.parametrize("switch", ["true", "false"])
def test_shards_are_remapped_whatever_the_toggle_says(tmp_path, monkeypatch, switch):
    monkeypatch.setenv("INFERENCE_OPTIMIZE", switch)
    tiny_pipeline().save_pretrained(tmp_path, max_shard_size="100KB")
    shards = list(tmp_path.glob("transformer/*.safetensors"))
    assert len(shards) > 2
    for shard in shards:
        edit_weights(shard, lambda weights: {f"module.{k}": v for k, v in weights.items()})
    rename = {r"^module\.": ""}
    pipe = load(tmp_path, profile=remapping(rename=rename))
    assert_same_network(pipe.transformer, tiny_pipeline().transformer)
    with refused("Missing: 'pos_embed.proj.bias'"):
        load(tmp_path, profile=remapping(rename=rename, enabled=False))
    shards[0].unlink()
    for profile in (None, remapping(rename=rename)):
        with refused(shards[0].name):
            load(tmp_path, profile=profile)


def test_the_report_lists_the_remapped_keys_and_undo_leaves_them(folder):
    def scramble(weights):
        weights["top"], weights["bottom"] = weights.pop("proj_out_2.weight").chunk(2)
        return weights | {"step": torch.zeros(1)}

    edit_weights(folder / WEIGHTS, scramble)
    profile = remapping(drop=["^step$"], join={"proj_out_2.weight": ["^top$", "^bottom$"]})
    pipe = load(folder, profile=profile)
    for _ in range(2):
        with optpipe.optimize(pipe, profile) as applied:
            sites = applied.report["remap_keys"].sites
            assert sites == ("transformer.proj_out_2.weight", "transformer.step")
    assert_same_network(pipe.transformer, tiny_pipeline().transformer)
    entry = optpipe.optimize(tiny_pipeline(), profile).report["remap_keys"]
    assert (entry.status, entry.note[:17]) == ("skipped", "nothing to remap:")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"proj_out_1.bias": None}, "Missing: 'proj_out_1.bias'."),
        ({"extra\x1b": torch.zeros(1)}, r"Left over: 'extra\x1b'."),
        ({"proj_out_1.bias": torch.zeros(5)}, "proj_out_1.bias is [5], not [96]"),
        ({"proj_out_1.bias": torch.zeros(96).char()}, "floating-point values for proj_out_1.bias"),
    ],
)
def test_remapped_weights_that_do_not_fit_are_errors(folder, change, message):
    edit_weights(
        folder / WEIGHTS, lambda w: {k: v for k, v in (w | change).items() if v is not None}
    )
    with refused(message):
        load(folder, profile=remapping(drop=["^step$"]))


@pytest.mark.parametrize(
    "change",
    [
        {"_class_name": ["custom", "Pipeline"]},
        {"_class_name": "HomeMadePipeline"},
        {"transformer": ["custom", "Model"]},
        {"transformer": ["diffusers", "HomeMadeModel"]},
        {"scheduler": ["json", "JSONDecoder"]},
    ],
)
def test_custom_code_is_refused(folder, hub_cache, change):
    edit_json(folder / "model_index.json", **change)
    hub_cache("someone/custom", folder)
    for source in (folder, "someone/custom"):
        with refused("custom code"):
            load(source)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model_index.json", None, "has no model_index.json"),
        ("model_index.json", "{", "cannot be read as JSON"),
        ("model_index.json", "[]", "must hold a JSON object"),
        ("transformer/config.json", None, "config.json is missing"),
        ("transformer/config.json", '{"patch_size": "two"}', "diffusers cannot load"),
        ("transformer/config.json", '{"num_layers": 1000000}', "the limit is 1000"),
        ("scheduler/scheduler_config.json", '{"beta_schedule": 1}', "does not describe a DDIM"),
        (WEIGHTS, None, "no file named diffusion_pytorch_model"),
        (WEIGHTS, "", "Copy or download the model again."),
        (WEIGHTS, "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_damaged_folders_are_explained(folder, name, content, message):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_text(content)
    with refused(message):
        load(folder)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("./absent", {}, "no file or folder './absent'"),
        ("models/absent.PT", {}, "no file or folder"),
        ("", {}, "no file or folder ''"),
        ("x" * 5000, {}, "no file or folder"),
        (__file__, {}, "is not a checkpoint file"),
        (3, {}, "a string or a path"),
        ("random:dit-xl-2-265", {}, "Did you mean 'random:dit-xl-2-256'?"),
        ("someone/absent", {}, "not in the hub's cache, and HF_HUB_OFFLINE"),
        ("some--one/absent", {}, "nor a valid hub id"),
        ("demo", {"device": "cdua"}, "Did you mean 'cuda'?"),
        ("demo", {"device": "cuda:99"}, "cuda"),
        ("demo", {"device": "meta"}, "no meta device"),
        ("demo", {"dtype": torch.int8}, "not one of auto, float32"),
        ("demo", {"heads": 4}, "is for checkpoint files"),
        ("demo", {"heads": 0}, "1 or more"),
        ("demo", {"vae": "./absent"}, "no VAE folder './absent'"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_arguments_are_explained(source, options, message):
    with refused(message):
        load(source, **options)


def test_one_networks_folder_is_not_taken_for_a_language_model(folder):
    with refused("has no model_index.json"):
        load(folder / "transformer")


def test_an_unreachable_hub_is_explained_and_the_cache_still_serves(folder, hub_cache, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    with refused("the hub cannot be reached (no route)"):
        load("someone/model")
    hub_cache("someone/model", folder)
    assert_same_network(load("someone/model").vae, tiny_vae())


def test_canonical_names(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    names = ["my model", "Demo", "Random:DiT-XL-2-256", "facebook/DiT-XL-2-256"]
    expected = [str(folder.resolve()), "demo", "random:dit-xl-2-256", "facebook/DiT-XL-2-256"]
    assert list(map(canonical_source, names)) == expected
    assert list(map(is_random, names)) == [False, False, True, False]
    assert Path(canonical_source(f"my model/{WEIGHTS}")) == folder.resolve() / WEIGHTS


@pytest.mark.parametrize("size", [256, 512])
def test_random_models_have_the_published_sizes(size):
    preset = FAMILY.presets[f"dit-xl-2-{size}"]
    with torch.device("meta"):
        transformer = diffusers.DiTTransformer2DModel(**preset.config)
        vae = diffusers.AutoencoderKL(**preset.vae[1])
    assert [round(model.num_parameters() / 1e6, 1) for model in (transformer, vae)] == [749.8, 83.7]
    assert transformer.config.sample_size * 2 ** (len(vae.config.block_out_channels) - 1) == size


def test_random_weights_are_seeded(monkeypatch):
    small = tiny_pipeline()
    sizes = {"config": small.transformer.config, "vae": ("AutoencoderKL", small.vae.config)}
    monkeypatch.setitem(
        FAMILY.presets, "dit-xl-2-256", replace(FAMILY.presets["dit-xl-2-256"], **sizes)
    )
    state = torch.get_rng_state()
    pipe = load("random:dit-xl-2-256")
    assert torch.equal(torch.get_rng_state(), state)
    assert not pipe.scheduler.config.clip_sample
    assert images(pipe).std() > 0

    torch.rand(1)
    halved = optpipe.load("random:dit-xl-2-256", dtype="float16")  # On the GPU, if there is one.
    for name in ("transformer", "vae"):
        weights = {k: v.half() for k, v in getattr(pipe, name).state_dict().items()}
        actual = getattr(halved, name).state_dict()
        torch.testing.assert_close(actual, weights, rtol=0, atol=0, check_device=False)

    first, second = pipe.transformer.transformer_blocks
    for a, b in zip(first.norm1.emb.parameters(), second.norm1.emb.parameters(), strict=True):
        assert torch.equal(a, b) and a.data_ptr() != b.data_ptr()
    assert not torch.equal(first.attn1.to_q.weight, second.attn1.to_q.weight)
    assert 0.99 < first.attn1.to_q.weight.abs().max() * 48**0.5 <= 1.000001
    assert 0.95 < first.norm1.emb.class_embedder.embedding_table.weight.std() < 1.05
    norm = pipe.vae.decoder.conv_norm_out
    assert norm.weight.eq(1).all() and norm.bias.eq(0).all()
