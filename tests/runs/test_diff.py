"""`optpipe diff` and its measures."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler
from PIL import Image
from safetensors.numpy import save_file
from skimage.metrics import normalized_root_mse, peak_signal_noise_ratio, structural_similarity

from optpipe.errors import OptpipeError
from optpipe.measure import metrics
from optpipe.runs.baseline import NoiseTape
from tests.support.cli_harness import break_the_rewrite, cli_fixture, outputs_in  # noqa: F401
from tests.support.models import tiny_pipeline

STORED = Path(__file__).parents[1] / "stored_runs" / "v1"


def copy_of_stored(name, edit=None, **changes):
    """`edit` changes run.json; each of `changes` adds to the last value of an output."""
    shutil.copytree(STORED, name)
    record = json.loads((STORED / "run.json").read_text())
    if edit:
        edit(record)
    Path(name, "run.json").write_text(json.dumps(record))
    outputs = {key: array.copy() for key, array in outputs_in(name).items()}
    for key, change in changes.items():
        outputs[key].flat[-1] += change
    save_file(outputs, f"{name}/outputs.safetensors")
    return name


@pytest.mark.parametrize("shape", [(3, 16, 23), (1, 7, 7)])
def test_measures_equal_scikit_images(shape):
    random = np.random.default_rng(0)
    first = random.random(shape)
    second = (0.8 * first + random.normal(0, 0.1, shape)).clip(0, 1)
    ssim = structural_similarity(first, second, data_range=1, channel_axis=0)
    assert metrics.ssim(first, second) == pytest.approx(ssim)
    assert metrics.psnr(first, second) == pytest.approx(peak_signal_noise_ratio(first, second))
    assert metrics.relative_error(first, second) == pytest.approx(
        normalized_root_mse(first, second)
    )


def test_a_right_rewrite_passes_and_is_pictured(cli):
    cli.run("--out", "a", "--label", 1, "--label", 2)
    assert "agree within the tolerance" in cli("diff", "a").out
    with Image.open("a/diff.png") as picture:
        assert picture.width > 3 * 256 and picture.height > 2 * 256
        assert picture.info["Title"] == "baseline | optimized | difference x 10000"


def test_a_wrong_rewrite_fails(cli, monkeypatch):
    break_the_rewrite(monkeypatch)
    cli.run()
    assert "below min_psnr 60" in cli("diff", status=1).out


def test_the_worst_row_is_judged_by_the_second_runs_tolerance(cli):
    strict = copy_of_stored("strict")
    lax = copy_of_stored("lax", lambda record: record["tolerance"].update(min_psnr=20), images=0.5)
    result = cli("diff", lax, strict, "--json", status=1).json
    assert [row["psnr"] for row in result["rows"]] == [None, result["worst"]["psnr"]]
    assert result["worst"]["max_error"] == pytest.approx(0.5)
    assert cli("diff", strict, lax, "--json").json["passed"]


def test_latents_alone_can_fail(cli):
    result = cli("diff", STORED, copy_of_stored("b", latents=100), status=1)
    assert "above max_relative_error" in result.out


@pytest.mark.parametrize("change", [{"images": np.nan}, {"latents": np.inf}])
def test_nan_fails_even_on_both_sides(cli, change):
    run = copy_of_stored("a", **change)
    assert "NaN" in cli("diff", run, run, "--json", status=1).json["failures"][0]


def test_a_run_warns_of_nan(cli):
    pipe = tiny_pipeline()
    pipe.transformer.proj_out_2.bias.data.fill_(torch.nan)
    pipe.save_pretrained(cli.model)
    assert "NaN" in cli.run().out
    cli("diff", status=1)


def test_each_differing_input_is_named(cli):
    cli.run("--out", "a")
    cli.run("--out", "b", "--seed", 1, "--steps", 3, "--label", 5, "--dtype", "bfloat16")
    message = cli("diff", "a", "b", status=2).err
    for text in ("seed: 0 against 1", "steps: 2", "[207] against [5]", "dtype", "--reference"):
        assert text in message
    assert "weights" not in message


def test_models_compare_by_content_and_not_by_path(cli):
    shutil.copytree(cli.model, "moved")
    cli.run("--out", "a")
    cli.run("--out", "b", "--model", "moved", "--guidance", 4, "--size", 16)
    assert "identical" in cli("diff", "a", "b").out

    pipe = tiny_pipeline(seed=1, num_attention_heads=4, attention_head_dim=12)
    pipe.scheduler = DDIMScheduler(clip_sample=True)
    pipe.save_pretrained("moved")
    message = cli("diff", "b", status=2).err
    for text in ("has changed", "weights:", "scheduler.clip_sample", "heads: 2 against 4"):
        assert text in message
    shutil.rmtree("moved")
    assert "cannot be made" in cli("diff", "b", status=2).err


def test_another_device_is_only_a_note(cli):
    other = copy_of_stored("b", lambda record: record["hardware"].update(device="cuda:0"))
    assert "cpu against cuda:0" in cli("diff", STORED, other).out


def test_the_latest_run_is_the_newest_of_this_folder(cli, monkeypatch):
    assert "no run here" in cli("diff", status=2).err
    cli.run("--out", "../elsewhere")
    in_runs = Path(cli.run("--json").json["folder"])
    assert Path(cli("diff", "--json").json["optimized"]).samefile(in_runs)
    os.utime(in_runs / "run.json", (0, 0))
    cli.run("--out", "../later")
    shutil.copytree(in_runs, "runs/.partial-0", copy_function=shutil.copy)
    assert Path(cli("diff", "--json").json["optimized"]).name == "later"
    monkeypatch.chdir("..")
    cli("diff", status=2)


@pytest.mark.parametrize(
    "scheduler",
    [
        DDIMScheduler(clip_sample=False),
        DDPMScheduler(clip_sample=False),
        DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"),  # Draws in float32.
    ],
    ids=lambda scheduler: type(scheduler).__name__,
)
def test_the_float32_reference_starts_from_the_same_noise(cli, scheduler):
    pipe = tiny_pipeline()
    pipe.scheduler = scheduler
    pipe.save_pretrained(cli.model)
    cli.run("--dtype", "float16")
    reference = cli("diff", "--reference", "float32", "--json").json["reference"]
    baseline, optimized = (reference[side]["latent_error"] for side in ("baseline", "optimized"))
    assert 0 < baseline < 0.02
    assert reference["ratio"] == optimized / baseline


def test_noise_is_replayed_whatever_the_generators_would_draw():
    with (tape := NoiseTape()):
        drawn = torch.randn(5, dtype=torch.bfloat16)
    tape.playing = True
    with tape:
        replayed = torch.randn(5, dtype=torch.float32)
        with pytest.raises(OptpipeError, match="other noise"):
            torch.randn(5)
    torch.testing.assert_close(replayed, drawn.float(), rtol=0, atol=0)


def test_a_float32_run_is_its_own_reference(cli):
    cli.run()
    assert "no ratio" in cli("diff", "--reference", "Float32").out
    assert "float32" in cli("diff", "--reference", "float64", status=2).err


def test_a_runs_own_picture_is_of_its_latest_verdict(cli):
    baseline, run = copy_of_stored("a"), copy_of_stored("b")
    Path("b/diff.png").write_text("of an earlier diff")
    cli("diff", baseline, run, "--out", "elsewhere.png")
    assert Path("b/diff.png").read_bytes() == Path("elsewhere.png").read_bytes()


def test_the_picture_replaces_only_another_diff(cli):
    run = copy_of_stored("a")
    for out in ("pictures", "pictures", "named.PNG"):
        cli("diff", run, run, "--out", out)
    assert Path("pictures/diff.png").read_bytes() == Path("named.PNG").read_bytes()
    Image.new("RGB", (1, 1)).save("mine.png")
    assert "not a diff" in cli("diff", run, run, "--out", "mine.png", status=2).err
    assert ".png file" in cli("diff", run, run, "--out", "a/run.json", status=2).err


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: record.update(format_version=5), "Upgrade optpipe"),
        (lambda record: record.pop("format_version"), "no valid format_version"),
        (lambda record: record["inputs"].pop("seed"), "missing required field `seed`"),
        (lambda record: record["inputs"].update(steps="2"), "got `str` - at `$.steps`"),
        (lambda record: record["inputs"].update(labels=[1]), "does not fit"),
        (lambda record: record["tolerance"].update(min_psnr=np.nan), "NaN is not a finite"),
        (lambda record: record["tolerance"].clear(), "tolerance is incomplete"),
    ],
)
def test_a_bad_record_is_refused(cli, edit, message):
    assert message in cli("diff", copy_of_stored("a", edit), status=2).err


@pytest.mark.parametrize("name", ["run.json", "outputs.safetensors"])
def test_a_damaged_or_incomplete_folder_is_refused(cli, name):
    path = Path(copy_of_stored("a"), name)
    for content in (path.read_bytes()[:-20], b"", b"[" * 100_000):
        path.write_bytes(content)
        assert f"{name} is damaged" in cli("diff", "a", status=2).err
    path.unlink()
    assert f"has no {name}" in cli("diff", "a", status=2).err
    assert "not a folder" in cli("diff", "absent", status=2).err


def test_a_record_saved_by_a_windows_editor_opens(cli):
    path = Path(copy_of_stored("a"), "run.json")
    path.write_text((STORED / "run.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    cli("diff", STORED, path)
