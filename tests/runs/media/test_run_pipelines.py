"""`run` and `diff` on text-to-image pipelines, with --arg. The stock pipeline is the oracle."""

import inspect
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.utils import load_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import optpipe
from optpipe.errors import InputError
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.runs import subject
from optpipe.runs.arguments import spell_arguments, type_arguments
from optpipe.runs.media.input_images import read_image
from optpipe.runs.request import parse_size
from tests.support import text_to_image
from tests.support.cli_harness import outputs_in
from tests.support.presets import shrink
from tests.support.saved_pipelines import BUILDERS, models_fixture, stock_images  # noqa: F401


def assert_saved(folder, expected):
    np.testing.assert_allclose(outputs_in(folder)["images"], expected, atol=2e-3, rtol=0)


def save_noise(path, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(16, 24, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    ("name", "guidance"), [("flux", 3.5), ("sd3", 7), ("pixart", 4.5), ("sd", 7.5), ("sdxl", 5)]
)
def test_each_family_runs_at_any_size_as_stock_does(models, name, guidance):
    record = models.run(name, "--prompt", "dog", "--size", "16x24", "--out", "run", "--json").json
    assert (record["inputs"]["guidance"], record["inputs"]["size"]) == (guidance, [16, 24])
    pipe, prompts = BUILDERS[name](), ["a cat", "dog"]
    call = {"prompt": prompts} if name == "sd" else seeded_prompt(pipe, prompts)
    call |= {"use_resolution_binning": False} if name == "pixart" else {}
    assert_saved("run", stock_images(pipe, width=16, height=24, **call))
    assert outputs_in("run")["latents"].shape == (2, pipe.vae.config.latent_channels, 12, 8)
    assert any("no text encoder" in note for note in record["notes"]) == (name != "sd")
    assert models("diff", "--json").json["passed"]


@pytest.mark.parametrize("name", ["flux", "sd"])
def test_a_prompted_pipeline_is_judged_by_its_steps(models, name):
    flags = "--profile", "auto", "--size", 16, "--check", "--json"
    gate = models.run(name, *flags).json["gate"]
    assert gate["second"]["captions"] != gate["diff"]["captions"]
    assert 0 < gate["diff"]["worst"]["steps"]["denoiser"] < 1


def test_steps_are_saved_in_order_though_an_encoded_image_is_channels_last(models):
    save_noise("a.png")
    models.run("sd", "--arg", "image=a.png", "--arg", "strength=1", "--out", "run")
    assert models("diff", "run", "--json").json["worst"]["steps"]["scheduler"] < 1


def test_ddpm_is_benchmarked(models):
    assert "agree" in models.run("ddpm", "--batch", 2, "--benchmark", "--repeats", 1).out


def test_the_steps_are_the_pipelines_own_or_its_schedules(models):
    flags = "run", "--model", models.folder("flux"), "--prompt", "a", "--size", 8, "--json"
    flags += "--profile", "stock"
    assert models(*flags).json["inputs"]["steps"] == 28
    assert models(*flags, "--arg", "sigmas=[1, 0.6, 0.2]").json["inputs"]["steps"] == 3
    assert models("diff", "--json").json["identical"]


def test_arguments_reach_the_pipeline_and_the_baseline(models):
    arguments = "negative_prompt=no", "ETA=1", "num-images-per-prompt=2"
    flags = [word for argument in arguments for word in ("--arg", argument)]
    record = models.run("sd", "--prompt", "dog", *flags, "--out", "a", "--json").json
    assert record["inputs"]["prompts"] == ["a cat", "a cat", "dog", "dog"]
    call = {"negative_prompt": ["no"] * 2, "eta": 1.0, "num_images_per_prompt": 2}
    assert_saved("a", stock_images(BUILDERS["sd"](), prompt=["a cat", "dog"], **call))
    assert models("diff", "--json").json["passed"]
    models.run("sd", "--prompt", "dog", *flags[2:], "--out", "b")
    assert "negative_prompt: no against the default" in models("diff", "a", "b", status=2).err


def test_cfg_and_several_images_without_a_text_encoder(models):
    arguments = "negative_prompt=dark", "true_cfg_scale=2", "num_images_per_prompt=2"
    models.run("flux", *(f"--arg={argument}" for argument in arguments), "--out", "run")
    pipe = BUILDERS["flux"]()
    prompt = seeded_prompt(pipe, ["a cat"] * 2, ["dark"] * 2)
    assert_saved("run", stock_images(pipe, width=16, height=16, true_cfg_scale=2.0, **prompt))


@pytest.mark.parametrize("task", ["Img2Img", "Inpaint"])
def test_an_image_chooses_the_task(models, task):
    files = {"image": "my: cat.PNG"} | ({"mask_image": "mask.jpg"} if task == "Inpaint" else {})
    for seed, path in enumerate(files.values()):
        save_noise(path, seed)
    flags = [f"--arg={name}={path}" for name, path in files.items()]
    models.run("sd", *flags, "--out", "run")
    pipe = getattr(diffusers, f"StableDiffusion{task}Pipeline").from_pipe(BUILDERS["sd"]())
    images = {name: load_image(path) for name, path in files.items()}
    assert_saved("run", stock_images(pipe, prompt=["a cat"], **images))


def test_images_are_compared_by_content(models, monkeypatch):
    save_noise("a.png")
    shutil.copy("a.png", "b.png")
    save_noise("c.png", seed=1)
    for name in "abc":
        models.run("sd", "--arg", f"image={name}.png", "--out", name, "--profile", "stock")
    assert models("diff", "a", "b", "--json").json["identical"]
    assert "image: a file with" in models("diff", "a", "c", status=2).err
    monkeypatch.chdir("a")
    assert models("diff", ".", "--json").json["identical"]
    save_noise("../a.png", seed=2)
    assert "has changed" in models("diff", ".", status=2).err
    Path("../a.png").unlink()
    assert "no file" in models("diff", ".", status=2).err


def test_deep_and_turned_images_are_read_as_they_look(tmp_path):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / "depth.png")
    assert np.asarray(read_image(tmp_path / "depth.png"))[0, :, 1].tolist() == [0, 100, 255]
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("CMYK", (4, 2)).save(tmp_path / "photo.jpg", exif=turned)
    assert np.asarray(read_image(tmp_path / "photo.jpg")).shape == (4, 2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eta", "name=value"),
        ("negativ_prompt=a", "Did you mean 'negative_prompt'"),
        ("kwargs=1", "no argument 'kwargs'"),
        ("height=16", "Use --size"),
        ("steps=3", "Use --steps"),
        ("output_type=pt", "A run sets it"),
        ("eta=1|Eta=2", "given twice"),
        ("eta=0,5", "It takes numbers"),
        ("eta=nan", "finite"),
        ("clip_skip=1.5", "whole numbers"),
        ("timesteps=[1, 2", "cannot be read"),
        (f"timesteps={'[' * 2000}{']' * 2000}", "at most 16 deep"),
        ("cross_attention_kwargs={scale:1}", "space after"),
        ("cross_attention_kwargs=0.5", "a mapping"),
        ("latents=noise.pt", "optpipe.compare("),
        ("callback_on_step_end=3", "optpipe.compare("),
        ("image=absent.png", "no file"),
        ("image=notes.png", "cannot be used as an image"),
        ("image=wide.png", "8193x1"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_argument_is_refused_before_loading(models, monkeypatch, arguments, message):
    monkeypatch.setattr(subject, "load_source", None)
    Path("notes.png").write_text("text")
    Image.new("L", (8193, 1)).save("wide.png")
    flags = [f"--arg={argument}" for argument in arguments.split("|")]
    assert message in models.run("sd", *flags, status=2).err


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("sd", "--size 20", "divisible by 8"),
        ("sd", "--size 16x0", "from 8 to 8192"),
        ("sd", "--size big", "768x1024"),
        ("sd", "--arg num_images_per_prompt=2 --batch 3", "divide a --batch"),
        ("sd", "--arg negative_prompt=[a,b]", "one for each prompt"),
        ("sdxl", "--arg image=a.png --arg strength=0.1", "leaves none of the 2 steps"),
        ("flux", "--arg sigmas=[1]", "Leave out --steps"),
        ("flux", "--arg prompt_2=dog", "is for a text encoder"),
        ("ddpm", "--size 8x16", "only images of 8 px"),
        ("ddpm", "--dtype bfloat16", "float16 or float32"),
    ],
)
def test_a_call_that_the_pipeline_cannot_make_is_bad_input(models, name, flags, message):
    save_noise("a.png")
    assert message in models.run(name, *flags.split(), status=2).err
    assert not Path("runs").exists()


def typed(*written):
    accepted = inspect.signature(diffusers.StableDiffusionXLPipeline.__call__).parameters
    return type_arguments(written, accepted, "SDXL")


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("eta=1", 1.0),
        ("eta= 1e-3 ", 0.001),
        ("clip_skip=2", 2),
        ("clip_skip=None", None),
        ("original_size=(8, 16)", [8, 16]),
        ("cross_attention_kwargs={scale: 0.5, a: [on]}", {"scale": 0.5, "a": [True]}),
        ("negative_prompt=1.10", "1.10"),
        ("negative_prompt=", ""),
        ("negative_prompt=null", None),
        ("negative_prompt='null'", "null"),
        ("negative_prompt=a=b: c # d", "a=b: c # d"),
        ("negative_prompt=[blurry], (dark:1.2)", "[blurry], (dark:1.2)"),
        ("negative_prompt=[no, 007]", ["no", "007"]),
    ],
)
def test_values_take_the_type_that_the_pipeline_declares(written, value):
    assert repr(*typed(written).values()) == repr(value)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(["negative_prompt", "sigmas", "cross_attention_kwargs"]),
    st.text("[]{}:, '\"\\1.e-&*!a\n\x85\U0001f600", max_size=10),
)
def test_any_value_is_refused_or_reaches_the_baseline_unchanged(name, text):
    try:
        values = typed(f"{name}={text}")
    except InputError as error:
        assert name in str(error)
    else:
        assert repr(typed(*spell_arguments(values))) == repr(values)


def test_tuples_are_passed_as_tuples(models):
    models.run("sdxl", "--arg", "original_size=[64, 32]", "--out", "run")
    pipe = BUILDERS["sdxl"]()
    assert_saved(
        "run", stock_images(pipe, original_size=(64, 32), **seeded_prompt(pipe, ["a cat"]))
    )


def test_sizes_as_people_write_them():
    written = "768X1024", " 768 \u00d7 1024 px", "512x512"
    assert list(map(parse_size, written)) == [[768, 1024], [768, 1024], 512]


def test_a_seeded_prompt_depends_on_its_own_text_alone():
    pipe = BUILDERS["pixart"]()
    both, alone = seeded_prompt(pipe, ["a b", "c"]), seeded_prompt(pipe, ["c"])
    assert both["prompt_embeds"].shape == (2, 300, text_to_image.TEXT_WIDTH)
    assert both["prompt_attention_mask"].sum(1).tolist() == [3, 2]
    assert torch.equal(both["prompt_embeds"][1:], alone["prompt_embeds"])
    assert not torch.equal(*both["prompt_embeds"])


@pytest.mark.parametrize("name", ["random:sd3-medium", "random:pixart-sigma"])
def test_a_random_model_is_seeded_and_as_diffusers_would_load_it(monkeypatch, tmp_path, name):
    shrink(monkeypatch, name)
    first, second = (optpipe.load(name, dtype="bf16", device="cpu", layers=1) for _ in range(2))
    assert len(first.transformer.transformer_blocks) == 1
    second.transformer.save_pretrained(tmp_path)
    stock = type(first.transformer).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    ours, theirs = (
        {**m.state_dict(), **dict(m.named_buffers())} for m in (first.transformer, stock)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert all(value.std() > 0 for value in ours.values())


@pytest.mark.parametrize(
    "name, flags, message",
    [
        ("sd3", ("--size", 64), "pos_embed_max_size"),
        ("flux", ("--arg", "ip_adapter_image=a.png"), "needs an IP-Adapter"),
        ("flux", ("--arg", "mask_image=a.png"), "--arg image=FILE"),
    ],
)
def test_what_the_pipeline_cannot_do_is_bad_input(models, name, flags, message):
    save_noise("a.png")
    assert message in " ".join(models.run(name, *flags, status=2).err.split())
