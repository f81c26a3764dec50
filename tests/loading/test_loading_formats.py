"""Spare keys, missing keys and variants in a pipeline's folder, against `from_pretrained`."""

import shutil

import diffusers
import huggingface_hub
import pytest
import sentencepiece
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optpipe.loading.variants import choose_variant, weight_files
from optpipe.runtime.target import models_in
from tests.support.loading import (
    WEIGHTS,
    assert_same_network,
    edit_json,
    edit_weights,
    load,
    refused,
    remapping,
)
from tests.support.models import tiny_pipeline, tiny_vae
from tests.support.saved_pipelines import BUILDERS


def assert_same_networks(pipe, stock):
    assert models_in(pipe).keys() == models_in(stock).keys()
    for name, model in models_in(stock).items():
        assert_same_network(getattr(pipe, name), model)


def test_pixart_alphas_spare_key_and_old_class_name(tmp_path, caplog):
    BUILDERS["pixart"]().save_pretrained(tmp_path)
    edit_json(tmp_path / "model_index.json", transformer=["diffusers", "Transformer2DModel"])
    edit_json(tmp_path / "transformer/config.json", _class_name="Transformer2DModel")
    spare = "caption_projection.y_embedding"
    edit_weights(tmp_path / WEIGHTS, lambda weights: weights | {spare: torch.zeros(3)})
    stock = diffusers.DiffusionPipeline.from_pretrained(tmp_path, tokenizer=None, text_encoder=None)
    assert_same_networks(load(tmp_path), stock)
    assert f"ignores: '{spare}'" in caplog.text


def test_a_t5_tokenizer_that_is_only_a_sentencepiece_model(tmp_path):
    """Released PixArt checkpoints have no tokenizer.json."""
    BUILDERS["pixart"]().save_pretrained(tmp_path)
    edit_json(tmp_path / "model_index.json", tokenizer=["transformers", "T5Tokenizer"])
    (prefix := tmp_path / "tokenizer/spiece").parent.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a red fox", "a red box"]),
        model_prefix=prefix,
        vocab_size=12,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    tokens = sentencepiece.SentencePieceProcessor(f"{prefix}.model").encode("a fox", add_eos=True)
    assert load(tmp_path).tokenizer.encode("a fox") == tokens


@pytest.mark.parametrize("component", ["unet", "vae", "text_encoder"])
def test_no_network_may_lack_a_weight(tmp_path, component):
    BUILDERS["sd"]().save_pretrained(tmp_path)
    (path,) = tmp_path.glob(f"{component}/*.safetensors")
    edit_weights(path, lambda weights: weights | {max(weights): torch.zeros(1, 1, 7)})
    with refused("is [1, 1, 7], not"):
        load(tmp_path)
    edit_weights(path, lambda weights: dict(sorted(weights.items())[:-1]))
    with refused(f"{component} do not fit its config. Missing: '"):
        load(tmp_path)


@pytest.mark.parametrize("shard_size", [None, "100KB"])
def test_the_only_variant_is_chosen(tmp_path, hub_cache, shard_size):
    folder = tmp_path / "sd"
    BUILDERS["sd"]().save_pretrained(folder, variant="fp16", max_shard_size=shard_size)
    hub_cache("someone/sd", folder)
    stock = diffusers.DiffusionPipeline.from_pretrained(folder, variant="fp16")
    assert_same_networks(load(folder), stock)
    assert_same_networks(load("someone/sd", profile=remapping(drop=["^step$"])), stock)


def test_a_variant_is_asked_for_where_there_is_a_choice(tmp_path):
    plain, other = tiny_pipeline(), tiny_pipeline()
    other.transformer.proj_out_1.bias.data += 1
    plain.save_pretrained(tmp_path)
    other.transformer.save_pretrained(tmp_path / "transformer", variant="ema")
    plain.transformer.save_pretrained(tmp_path / "transformer", variant="fp16")
    assert_same_networks(load(tmp_path), plain)
    assert_same_networks(load(tmp_path, variant="ema"), other)
    with refused("no weights of the variant 'bf16' (--variant). Choose from: ema, fp16."):
        load(tmp_path, variant="bf16")
    (tmp_path / WEIGHTS).unlink()
    with refused("only as variants: ema, fp16. Choose one with variant= (--variant)."):
        load(tmp_path)
    with refused("is for folders and hub ids"):
        load("random:dit-xl-2-256", variant="fp16")


def test_another_vae_has_variants_of_its_own(tmp_path):
    tiny_pipeline().save_pretrained(tmp_path / "dit", variant="ema")
    tiny_vae(seed=5).save_pretrained(tmp_path / "vae", variant="fp16")
    pipe = load(tmp_path / "dit", variant="ema", vae=tmp_path / "vae")
    assert_same_network(pipe.vae, tiny_vae(seed=5))


def test_only_the_vae_of_a_pipeline_on_the_hub_is_fetched(tmp_path, monkeypatch):
    remote, fetched = tmp_path / "remote", tmp_path / "fetched"
    for variant in (None, "fp16"):
        tiny_pipeline().save_pretrained(remote, variant=variant, max_shard_size="20KB")
    names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]

    def download(repo, name, **options):
        (fetched / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / name, fetched / name)

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url, timeout: None)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same_network(load(remote, vae="someone/dit").vae, tiny_vae())
    assert [path.name for path in fetched.iterdir()] == ["vae"]
    assert not list(fetched.glob("vae/*fp16*.safetensors"))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    variant=st.none() | st.text("bfp168_-", min_size=1, max_size=7),
    form=st.sampled_from(
        [
            "model{}.safetensors",
            "pytorch_model{}.bin",
            "diffusion_pytorch_model{}-00001-of-00002.safetensors",
            "diffusion_pytorch_model-00001-of-00002{}.safetensors",
            "model.safetensors-00001-of-00002{}.safetensors",
        ]
    ),
)
def test_a_variant_is_read_from_a_files_name(variant, form):
    name = "unet/" + form.format(f".{variant}" if variant else "")
    files = [name, "unet/config.json", "unet/training_args.bin", "unused/model.other.safetensors"]
    assert choose_variant(files, ["unet", "scheduler"], None, "it") == variant
    assert weight_files(files, "unet", variant) == [name]
