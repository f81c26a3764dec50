"""`run --lora`. The oracle is a stock pipeline with the LoRA's product added to its weights."""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.runtime.target import denoiser_of
from tests.support.cli_harness import outputs_in
from tests.support.loading import edit_weights
from tests.support.saved_pipelines import BUILDERS, models_fixture, stock_images  # noqa: F401


def make_lora(pipe, path, scale=1.0, prefix=None, seed=0, metadata=None):
    """Save a LoRA of the denoiser's q projections, and merge it into `pipe` by hand."""
    prefix = ("unet." if hasattr(pipe, "unet") else "transformer.") if prefix is None else prefix
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, layer in denoiser_of(pipe).named_modules():
        if name.endswith(".to_q"):
            down = torch.randn(2, layer.in_features, generator=generator) * 0.3
            up = torch.randn(layer.out_features, 2, generator=generator) * 0.3
            weights |= {f"{prefix}{name}.lora_A.weight": down, f"{prefix}{name}.lora_B.weight": up}
            layer.weight.data += scale * up @ down
    Path(path).parent.mkdir(exist_ok=True)
    save_file(weights, path, metadata)


def assert_merged(name, pipe):
    calls = {"sd": {"prompt": ["a cat"]}, "dit": {"class_labels": [207]}, "ddpm": {}}
    call = calls[name] if name in calls else seeded_prompt(pipe, ["a cat"])
    call |= {} if name in calls else {"width": 16, "height": 16}
    call |= {"use_resolution_binning": False} if name == "pixart" else {}
    saved = outputs_in("run")["images"]
    np.testing.assert_allclose(saved, stock_images(pipe, **call), atol=1e-3, rtol=0)
    assert np.abs(saved - stock_images(BUILDERS[name](), **call)).max() > 1e-2


@pytest.mark.parametrize("name", ["flux", "pixart", "sd", "dit"])
def test_loras_add_up_at_their_scales(models, name):
    pipe = BUILDERS[name]()
    make_lora(pipe, "a:0.5")
    make_lora(pipe, "c:/B.SAFETENSORS", -0.7, seed=1)
    models.run(name, "--lora", "a:0.5", "--lora", "c::-0.7", "--out", "run")
    assert_merged(name, pipe)
    assert models("diff", "--json").json["passed"]


def test_an_adapter_that_peft_saved_keeps_its_alpha(models):
    pipe = BUILDERS["pixart"]()
    make_lora(pipe, "peft/adapter_model.safetensors", 3, "base_model.model.")
    config = {"r": 2, "lora_alpha": 6, "target_modules": ["to_q"], "lora_dropout": 0.5}
    Path("peft/adapter_config.json").write_text(json.dumps(config))
    models.run("pixart", "--lora", "peft", "--out", "run")
    assert_merged("pixart", pipe)


def save_with_peft(pipe, folder, **settings):
    """Give the denoiser an adapter that seems trained, and save that."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["to_q", "to_v"], **settings)
    adapted = peft.get_peft_model(denoiser_of(pipe), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"use_dora": True, "alpha_pattern": {"to_v": 1}},
        {"modules_to_save": ["proj_out_2"], "exclude_modules": r".*\.0\.attn1\.to_q"},
    ],
    ids=lambda settings: str(next(iter(settings.items()))),
)
def test_an_adapter_computes_what_it_did_under_peft(models, settings):
    pipe = BUILDERS["dit"]()
    save_with_peft(pipe, "adapter", **settings)
    make_lora(BUILDERS["dit"](), "plain")
    for order in (("adapter", "plain:0"), ("plain:0", "adapter")):
        shutil.rmtree("run", ignore_errors=True)
        models.run("dit", "--lora", order[0], "--lora", order[1], "--out", "run")
        assert_merged("dit", pipe)


@pytest.mark.parametrize(
    ("initialization", "loras", "message"),
    [
        ("pissa", ["adapter:0.5"], "pissa, which changes the model's own weights and works only"),
        ("olora", ["adapter", "adapter"], "with no other such"),
        ("pissa_niter_2", ["adapter"], "cannot be repeated"),
    ],
)
def test_a_change_to_the_base_weights_is_exact_or_refused(models, initialization, loras, message):
    save_with_peft(BUILDERS["dit"](), "adapter", init_lora_weights=initialization)
    flags = [word for lora in loras for word in ("--lora", lora)]
    assert message in " ".join(models.run("dit", *flags, status=2).err.split())


def test_pissa_in_diffusers_format_is_not_scaled_either(models):
    pipe, config = BUILDERS["dit"](), {"r": 2, "lora_alpha": 4, "target_modules": ["to_q", "to_v"]}
    save_with_peft(pipe, "adapter", init_lora_weights="pissa")
    packed = json.dumps(config | {"init_lora_weights": "pissa"})
    weights = load_file("adapter/adapter_model.safetensors")
    weights = {key.removeprefix("base_model.model."): value for key, value in weights.items()}
    save_file(weights, "a.safetensors", {"lora_adapter_metadata": packed})
    models.run("dit", "--lora", "a.safetensors", "--out", "run")
    assert_merged("dit", pipe)
    assert "pissa" in models.run("dit", "--lora", "a.safetensors:2", status=2).err


def test_an_adapter_that_lacks_a_weight_is_refused(models):
    save_with_peft(BUILDERS["dit"](), "adapter")
    edit_weights("adapter/adapter_model.safetensors", lambda held: dict(sorted(held.items())[1:]))
    assert "it lacks" in models.run("dit", "--lora", "adapter", status=2).err


def test_an_alpha_in_the_files_metadata_is_kept(models):
    pipe, config = BUILDERS["sd3"](), {"r": 2, "lora_alpha": 4, "target_modules": ["to_q"]}
    packed = json.dumps({f"transformer.{key}": value for key, value in config.items()})
    make_lora(pipe, "a.safetensors", 2, metadata={"lora_adapter_metadata": packed})
    models.run("sd3", "--lora", "a.safetensors", "--out", "run")
    assert_merged("sd3", pipe)


def test_it_stays_unfused_under_quantize(models):
    make_lora(BUILDERS["dit"](), "a")
    Path("int8.yaml").write_text(
        "rules: [quantize: {format: int8}]\ntolerance: {min_psnr: 35, max_relative_error: 0.05}"
    )
    flags = "--lora", "a", "--profile", "int8.yaml", "--benchmark", "--repeats", 1, "--json"
    record = models.run("dit", *flags).json
    assert "transformer.transformer_blocks.0.attn1.to_q" in record["report"][0]["sites"]
    assert "in adapters" in record["report"][0]["note"]


def test_loras_are_compared_by_content_and_scale(models):
    make_lora(BUILDERS["dit"](), "a")
    shutil.copy("a", "b")
    for out, lora in (("1", "a"), ("2", "b:1"), ("3", "a:2")):
        models.run("dit", "--lora", lora, "--out", out)
    assert models("diff", "1", "2", "--json").json["identical"]
    assert "LoRAs: " in models("diff", "1", "3", status=2).err
    make_lora(BUILDERS["dit"](), "a", seed=1)
    assert "has changed" in models("diff", "1", status=2).err


@pytest.mark.parametrize(
    ("name", "lora", "message"),
    [
        ("dit", "absent:1", "names no file"),
        ("dit", "for-dit:0,5", "such as 0.8"),
        ("dit", "for-dit:inf", "such as 0.8"),
        ("dit", "pickle.safetensors", "could run code"),
        ("dit", "model.safetensors", "holds no LoRA"),
        ("dit", ".", "Name the LoRA's file"),
        ("dit", "narrow", "size mismatch"),
        ("sd", "for-dit", "match no layer"),
        ("sd3", "for-dit", "does not fit"),
    ],
)
def test_a_bad_lora_is_refused(models, name, lora, message):
    make_lora(BUILDERS["dit"](), "for-dit")
    make_lora(BUILDERS["dit"](attention_head_dim=8), "narrow")
    torch.save({"lora_A": torch.ones(1)}, "pickle.safetensors")
    save_file({"weight": torch.ones(1)}, "model.safetensors")
    assert message in models.run(name, "--lora", lora, status=2).err


def test_without_peft_the_fix_is_named(models, monkeypatch):
    make_lora(BUILDERS["dit"](), "a")
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "peft" else find(n, *a)
    )
    assert "pip install peft" in models.run("dit", "--lora", "a", status=2).err
