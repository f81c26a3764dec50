"""The bundled video model is small, and its prompt decides its clip."""

import pytest
import torch

import optpipe
from optpipe.loading.sources import BUNDLED
from scripts.train_demo_video.shapes import FRAMES, SCENES, SIZE, judge, prompt_for
from tests.support.cli_harness import cli_fixture, outputs_in  # noqa: F401


@pytest.fixture(scope="module")
def pipe():
    return optpipe.load("demo-video", device="cpu")


def test_it_is_at_most_six_megabytes():
    files = BUNDLED["demo-video"].rglob("*.*")
    assert 0 < sum(path.stat().st_size for path in files) <= 6_000_000


def test_the_prompt_decides_the_clip(pipe):
    scenes = SCENES[::21]  # Each colour, shape and direction.
    clips = pipe(
        [prompt_for(*scene) for scene in scenes],
        height=SIZE,
        width=SIZE,
        num_frames=FRAMES,
        num_inference_steps=10,
        guidance_scale=2,
        generator=[torch.Generator().manual_seed(0) for _ in scenes],
        output_type="pt",
    ).frames
    assert [judge(clip) for clip in clips] == scenes


def test_any_text_is_a_prompt(pipe):
    prompts = ["a red circle moving left", "A RED circle, moving left!", "", "赤い 🦊 fox " * 600]
    plain, loud, *odd = pipe.encode_prompt(prompts, do_classifier_free_guidance=False)[0]
    torch.testing.assert_close(loud, plain)
    assert all(text.isfinite().all() for text in odd)


def test_it_passes_the_gate_with_no_other_flag(cli):
    run = cli("run", "--model", "demo-video", "--check", "--json").json
    (clip,) = torch.from_numpy(outputs_in(run["folder"])["frames"])
    assert judge(clip) == ("red", "circle", "left")
