"""Pipelines whose calls or results are unlike the others'. The stock pipeline is the oracle."""

import importlib.util
import io
import json
import logging
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import optpipe
from optpipe.runs.media import picture
from tests.support.cli_harness import outputs_in
from tests.support.saved_pipelines import BUILDERS, models_fixture  # noqa: F401


def seeded():
    return torch.Generator().manual_seed(0)


def test_layers_keep_their_transparency_in_and_out(models, monkeypatch):
    module = "diffusers.pipelines.qwenimage.pipeline_qwenimage_layered"
    monkeypatch.setattr(f"{module}.calculate_dimensions", lambda *_: (32, 32))  # Not 640.
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 4), dtype="u1"))
    image.save("a.png")
    flags = "--prompt", "a cat", "--steps", 2, "--arg", "image=a.png", "--arg", "layers=2"
    model = "--model", models.folder("qwen_layered"), "--device", "cpu"
    assert "one below another" in models("run", *model, *flags, "--check", "--out", "run").out

    call = {"layers": 2, "num_inference_steps": 2, "generator": seeded()}
    (layers,) = BUILDERS["qwen_layered"]()(image, "a cat", **call).images
    with Image.open("run/000-a-cat.png") as saved:
        assert saved.mode == "RGBA"
        np.testing.assert_allclose(np.asarray(saved, int), np.concatenate(layers), atol=1)
    models("report", "run")
    assert 'alt="baseline"' in Path("report.html").read_text()


def test_an_error_in_alpha_alone_shows_in_the_difference():
    baseline, frame = np.ones((2, 4, 1, 1), np.float32)
    frame[3] = 0.8
    assert picture.difference(baseline, frame, 2).getpixel((0, 0)) == (102, 102, 102)


def test_a_clip_that_comes_as_images_is_a_video(models):
    pipe = diffusers.TextToVideoZeroPipeline(
        **{k: part for k, part in BUILDERS["sd"]().components.items() if k != "image_encoder"},
        requires_safety_checker=False,
    )
    pipe.scheduler = diffusers.DDIMScheduler()
    pipe.save_pretrained("zero")
    flags = "run", "--model", "zero", "--prompt", "a", "--steps", 4, "--frames", 3, "--device=cpu"
    models(*flags, "--arg", "t0=1", "--arg", "t1=2", "--profile", "stock", "--out", "run")
    call = {"video_length": 3, "num_inference_steps": 4, "t0": 1, "t1": 2, "output_type": "np"}
    expected = pipe("a", **call, generator=seeded()).images.transpose(0, 3, 1, 2)
    np.testing.assert_allclose(outputs_in("run")["frames"][0], expected, atol=1e-5)
    assert Path("run/000-a.mp4").exists()
    assert "one clip a call" in models(*flags, "--batch", 2, status=2).err


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("LucyEdit", "", "needs `video`. Add --arg video=FILE."),
        ("CycleDiffusion", "", "Add --arg source_prompt=VALUE."),
        ("KandinskyV22", "", "needs `image_embeds`. It takes an object"),
        (
            "HeliosPyramid",
            "--steps 3",
            "Use --arg sigmas or --arg pyramid_num_inference_steps_list",
        ),
        ("QwenImage21", "--guidance 3", "takes no --guidance. Use --arg true_cfg_scale."),
        ("LTXLatentUpsample", "", "no step count or prompt"),
    ],
)
def test_a_call_that_cannot_work_is_refused_without_the_weights(models, name, flags, message):
    Path("model_index.json").write_text(json.dumps({"_class_name": f"{name}Pipeline"}))
    assert message in models("run", "--model=.", *flags.split(), status=2).err


def test_a_warning_of_the_pipeline_is_not_repeated_for_each_call(models, monkeypatch):
    said = io.StringIO()
    monkeypatch.setattr(logging.getLogger("diffusers"), "handlers", [logging.StreamHandler(said)])
    models.run("wan", "--frames", 2, "--benchmark", "--repeats", 3)
    assert said.getvalue().count("has to be divisible") == 2  # Once for each side.


def test_a_length_that_fails_inside_the_network_is_named(models):
    said = models.run("wan", "--frames", 1001, status=3).err
    assert "cannot take this --size or --frames" in said


def test_a_pipeline_without_a_step_count_runs(models):
    pytest.importorskip("ftfy")
    steps = "--arg", "pyramid_num_inference_steps_list=[1, 1, 1]"
    flags = "--prompt", "a", "--size", 64, "--frames", 9, "--device", "cpu", "--check", "--json"
    record = models("run", "--model", models.folder("helios"), *steps, *flags).json
    assert (record["kind"], record["inputs"]["steps"]) == ("video", None)


def test_image_to_video_reads_its_prompt_with_a_text_encoder(models):
    pytest.importorskip("ftfy")
    parts = optpipe.load("demo-video", device="cpu").components
    diffusers.WanPipeline(**parts, expand_timesteps=True).save_pretrained("wan")
    image = Image.new("RGB", (16, 16), "red")
    image.save("a.png")
    flags = "--prompt", "blue", "--size", 16, "--frames", 5, "--steps", 2, "--device", "cpu"
    models("run", "--model", "wan", *flags, "--arg", "image=a.png", "--out", "run")
    call = {"height": 16, "width": 16, "num_frames": 5, "num_inference_steps": 2}
    stock = diffusers.WanImageToVideoPipeline(**parts, expand_timesteps=True)
    expected = stock(image, "blue", **call, generator=seeded(), output_type="pt").frames
    np.testing.assert_allclose(outputs_in("run")["frames"], expected, atol=1e-4)


def test_a_processor_that_needs_torchvision_says_so(models):
    if importlib.util.find_spec("torchvision"):
        pytest.skip("torchvision is installed")
    folder = Path(shutil.copytree(models.folder("qwen_layered"), "model"))
    shutil.copytree(folder / "tokenizer", folder / "processor")
    types = {"image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "processor/preprocessor_config.json").write_text(json.dumps(types))
    index = json.loads((folder / "model_index.json").read_text())
    index["processor"] = "transformers", "Qwen2VLProcessor"
    (folder / "model_index.json").write_text(json.dumps(index))
    said = models("run", "--model", folder, "--prompt", "a", status=2).err
    assert "Torchvision" in said and said.endswith("environment. Install it with pip.\n")
