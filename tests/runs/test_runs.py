"""`optpipe run`: its inputs, its outputs, its folder and its benchmark."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, UNet2DModel
from PIL import Image

from optpipe.cli.run_view import speed_verdict
from optpipe.errors import InputError
from optpipe.runs import identity, subject
from optpipe.runs.folder import open_run, save_run
from optpipe.runs.media.calling import Caller
from optpipe.runs.media.resolve import resolve_inputs
from optpipe.runs.request import Request
from tests.support.cli_harness import break_the_rewrite, cli_fixture, outputs_in  # noqa: F401
from tests.support.models import randomize, tiny_pipeline

STORED = Path(__file__).parents[1] / "stored_runs" / "v1"


def test_the_default_run_uses_the_demo_and_says_so(cli):
    result = cli("run", "--steps", 1)
    (folder,) = Path("runs").iterdir()
    assert "bundled demo" in result.err
    assert all(text in result.out for text in (str(folder), "concat_qkv", "first call"))
    assert folder.name.endswith("-auto")
    run = open_run(folder)
    assert run.record.inputs.labels == [0, 5, 10, 15]
    assert run.outputs.frames[:, 0].shape == (4, 3, 64, 64)
    pixels = np.asarray(Image.open(folder / "001-green-square.png")).transpose(2, 0, 1)
    assert np.array_equal(pixels, (run.outputs.frames[1, 0] * 255).round())


def test_labels_by_name_and_number_cycle_to_fill_the_batch(cli):
    labels = ("--label", "Blue  RING", "--label", 207)
    result = cli.run("--model", "demo", "--steps", 1, *labels, "--batch", 3, "--size", 64, "--json")
    assert result.json["inputs"]["labels"] == [18, 207, 18]
    assert "Label 207 is not one of the 20 classes" in result.err


def test_toggled_off_it_is_stock_bit_for_bit(cli, monkeypatch):
    monkeypatch.setenv("INFERENCE_OPTIMIZE", "oFF")
    record = cli.run("--seed", 7, "--guidance", 2.5, "--out", "off", "--json").json
    pipe = tiny_pipeline()
    images = pipe([207], 2.5, torch.Generator().manual_seed(7), 2, output_type="pt").images
    saved = outputs_in("off")
    assert np.array_equal(saved["images"], images.numpy())
    assert {entry["status"] for entry in record["report"]} == {"skipped"}
    assert record["toggles"]["optimize"] is False

    decoded = pipe.vae.decode(torch.tensor(saved["latents"]) / pipe.vae.config.scaling_factor)
    torch.testing.assert_close((decoded.sample / 2 + 0.5).clamp(0, 1), images, atol=1e-4, rtol=0)


def test_the_environment_names_the_default_profile(cli, monkeypatch):
    monkeypatch.setenv("OPTPIPE_PROFILE", "stock")
    assert cli.run("--json").json["report"] == []
    assert cli.run("--json", "--profile", "dit_fast.yaml").json["report"] != []


def test_a_seed_fixes_a_stochastic_scheduler(cli):
    pipe = tiny_pipeline()
    pipe.scheduler = DDPMScheduler()
    pipe.save_pretrained(cli.model)
    for name, seed in (("a", 1), ("b", 2), ("c", 1)):
        cli.run("--seed", seed, "--out", name)
    a, b, c = (outputs_in(name)["images"] for name in "abc")
    assert np.array_equal(a, c)
    assert not np.array_equal(a, b)


def test_a_pipeline_without_labels_or_vae(cli):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(sample_size=8, block_out_channels=[32], layers_per_block=1, **blocks)
    DDIMPipeline(randomize(unet), DDIMScheduler()).save_pretrained("ddim")
    flags = ("--model", "ddim", "--profile", "stock")
    cli.run(*flags, "--batch", 2, "--out", "run")
    assert {name: a.shape for name, a in outputs_in("run").items()} == {"images": (2, 3, 8, 8)}
    assert cli("diff", "--json").json["identical"]
    assert "takes no --guidance" in cli.run(*flags, "--guidance", 2, status=2).err


def test_flags_reach_a_text_to_image_signature():
    class TextToImage:
        def __call__(
            self, prompt, height=0, width=0, num_inference_steps=1, guidance_scale=7.5
        ): ...

    pipe, model = TextToImage(), open_run(STORED).record.inputs.model
    inputs = resolve_inputs(Request(prompts=("a", "b"), batch=3, size=32), pipe, model)
    assert inputs.call_arguments(pipe) == {
        "prompt": ["a", "b", "a"],
        "height": 32,
        "width": 32,
        "num_inference_steps": 1,
        "guidance_scale": 7.5,
    }
    with pytest.raises(InputError, match="needs a prompt"):
        resolve_inputs(Request(), pipe, model)


def test_random_weights_are_labelled_everywhere(cli, monkeypatch):
    monkeypatch.setattr(subject, "load_source", lambda *args, **options: tiny_pipeline())
    assert "random weights" in cli.run("--model", "random:dit-xl-2-256", "--out", "run").out
    assert json.loads(Path("run/run.json").read_text())["inputs"]["model"]["random_weights"]
    assert "Random weights" in cli("diff").out
    for name in ("000-label-207.png", "diff.png"):
        with Image.open(f"run/{name}") as picture:
            assert "Random weights" in picture.info["Warning"]


def test_the_fingerprint_sees_one_bit_and_a_swap(monkeypatch):
    monkeypatch.setattr("optpipe.runtime.weights._CHUNK", 1000)
    pipe = tiny_pipeline()
    seen = [identity.weights_fingerprint(pipe)]
    pipe.vae.to(memory_format=torch.channels_last)
    assert identity.weights_fingerprint(pipe) == seen[0]
    weight = pipe.transformer.transformer_blocks[1].attn1.to_q.weight.data
    weight.view(torch.int32)[-1, -1] ^= 1
    seen.append(identity.weights_fingerprint(pipe))
    weight[0, :2] = weight[0, :2].flip(0)
    seen.append(identity.weights_fingerprint(pipe))
    assert len(set(seen)) == 3


def test_a_stored_version_1_run_opens():
    run = open_run(STORED)
    assert (run.record.format_version, run.record.inputs.labels) == (1, [3, 207])
    assert run.outputs.frames[:, 0].shape == (2, 3, 16, 16)
    assert run.outputs.latents.shape == (2, 4, 8, 8)


def test_runs_of_one_second_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = open_run(STORED)
    record = replace(run.record, profile_name="../a b\n")
    first, second = (save_run(record, run.outputs, None).folder for _ in range(2))
    assert first.name.endswith("-a-b")
    assert sorted((tmp_path / "runs").iterdir()) == [first, second]


def test_a_destination_filled_meanwhile_loses_neither_side(cli, monkeypatch):
    record = Caller.record

    def race(self):
        Path("out/theirs").write_text("kept")
        return record(self)

    Path("out").mkdir()
    monkeypatch.setattr(Caller, "record", race)
    assert "out-2" in cli.run("--out", "out", status=2).err
    assert [path.name for path in Path("out").iterdir()] == ["theirs"]
    assert open_run(Path("out-2")).outputs.is_finite()


def test_only_a_benchmark_warms_up_and_it_starts_optimized(cli, monkeypatch):
    calls, call = [], Caller._call

    def spy(self, output_type):
        calls.append(("forward" in vars(self.pipe.transformer), output_type))
        return call(self, output_type)

    monkeypatch.setattr(Caller, "_call", spy)
    cli.run()
    assert calls == [(True, "np")]
    calls.clear()
    record = cli.run("--benchmark", "--repeats", 3, "--json").json
    timed = [(fast, kind) for fast in (True, False) for kind in ["pil"] * 5 + ["np"]]
    assert calls == timed + [(False, "np")] * 3  # Stock follows the steps, and is nudged.
    stock, optimized = record["benchmark"].values()
    assert optimized["median_seconds"] == sorted(optimized["seconds"])[1]
    assert optimized["speedup"] == stock["median_seconds"] / optimized["median_seconds"]
    timings = record["timings"]
    assert optimized["first_call_seconds"] == timings["optimize_seconds"] + timings["call_seconds"]


def test_a_benchmark_of_a_wrong_rewrite_fails(cli, monkeypatch):
    break_the_rewrite(monkeypatch)
    assert "differ from stock" in cli.run("--benchmark", "--repeats", 1, status=1).out


def test_against_compile_wraps_both_networks_and_restores_them(cli, monkeypatch):
    pipes, called = [], set()

    def fake_compile(function, mode):
        return lambda *args, **kwargs: called.add(function.__name__) or function(*args, **kwargs)

    monkeypatch.setattr(
        subject, "load_source", lambda *_, **__: pipes.append(tiny_pipeline()) or pipes[-1]
    )
    monkeypatch.setattr(torch, "compile", fake_compile)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "C++ compiler" in cli.run("--against", "compile", status=2).err
    monkeypatch.setenv("CXX", "sh")
    assert "torch.compile" in cli.run("--against", "compile", "--repeats", 1).out
    assert len(called) == 2
    assert "forward" not in vars(pipes[-1].transformer)
    assert "decode" not in vars(pipes[-1].vae)


def test_a_slowdown_is_called_one():
    slow, fast = ({"median_seconds": median, "seconds": [median] * 6} for median in (2, 1))
    assert speed_verdict(slow, fast, "stock") == "Optimized is 2.00x SLOWER than stock."
    assert speed_verdict(fast, slow, "stock") == "Optimized is 2.00x as fast as stock."
    assert "about as fast" in speed_verdict(fast | {"median_seconds": 1.001}, fast, "stock")
    assert "within noise" in speed_verdict(fast, fast, "stock")
