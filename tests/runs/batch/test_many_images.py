"""`--inputs` and the gate, for image pipelines."""

import itertools
import json
import shutil
import signal
import weakref
from gc import collect
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.numpy import load_file, save_file

from optpipe.runs import execute, subject
from optpipe.runs.folder import open_batches, open_run
from optpipe.runs.media.calling import Caller
from tests.support.cli_harness import break_the_rewrite, cli_fixture, outputs_in  # noqa: F401
from tests.support.models import tiny_pipeline
from tests.support.rows_harness import batches_in, images_of, in_processes, write
from tests.support.saved_pipelines import BUILDERS, sd_that_reads

STORED = Path(__file__).parents[2] / "stored_runs" / "v2_rows"


@pytest.fixture(autouse=True)
def no_collecting(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take much of these tests' time.


@pytest.fixture
def batch_sizes(monkeypatch):
    """Of each call of the pipeline."""
    sizes, call = [], Caller._call
    monkeypatch.setattr(
        Caller, "_call", lambda self, form: sizes.append(self.inputs.batch) or call(self, form)
    )
    return sizes


def alone(pipe, seed, **arguments):
    """One image from stock diffusers."""
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    arguments = {"num_inference_steps": 2, "output_type": "np", **arguments}
    return pipe(generator=generator, **arguments).images[0].transpose(2, 0, 1)


def assert_close(images, expected):
    np.testing.assert_allclose(images, np.stack(expected), atol=2e-4)


@pytest.mark.parametrize(
    ("scheduler", "guidance", "calls"),
    [
        ("DDIMScheduler", 1, [2, 1]),
        ("DDPMScheduler", 4, [2, 2, 1]),
    ],
)
def test_each_row_is_what_stock_makes_of_it_alone(
    cli, device, batch_sizes, scheduler, guidance, calls
):
    pipe = tiny_pipeline()
    pipe.scheduler = getattr(diffusers, scheduler)()
    pipe.save_pretrained(cli.model)
    rows = write("a.csv", "label,seed", "3,", "207,40", "3,")
    pipe.to(device)
    rows += "--device", device, "--dtype", "float32"
    done = cli.run(*rows, "--batch", 2, "--seed", 7, "--guidance", guidance, "--out", "r")
    assert "3 of 3 rows" in done.err
    assert batch_sizes == calls
    expected = [
        alone(pipe, seed, class_labels=[label], guidance_scale=guidance)
        for label, seed in ((3, 7), (207, 40), (3, 9))
    ]
    assert_close(images_of("r"), expected)
    assert Path("r/batches/000002-000002/000002-label-3.png").is_file()
    cli("diff", "r/batches/000000-000001")


def test_a_scheduler_with_a_sampler_of_its_own_gets_one_row_at_a_time(cli):
    pipe = tiny_pipeline()
    pytest.importorskip("torchsde")
    pipe.scheduler = diffusers.DPMSolverSDEScheduler()
    pipe.save_pretrained(cli.model)
    assert "one at a time" in cli.run(*write("a.txt", 3, 4), "--out", "r").out
    assert_close(images_of("r"), [alone(pipe, row, class_labels=[3 + row]) for row in range(2)])


def test_prompts_with_negative_prompts_and_an_input_image(cli):
    pipe = sd_that_reads()
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler(steps_offset=1)
    pipe.save_pretrained("sd")
    rows = write("a.jsonl", '{"prompt": "a cat", "negative_prompt": "dark"}', '"a dog"')
    flags = *rows, "--model", "sd", "--arg", "negative_prompt=blur"
    cli.run(*flags, "--out", "r", "--check")
    calls = [{"prompt": "a cat", "negative_prompt": "dark"}]
    calls += [{"prompt": "a dog", "negative_prompt": "blur"}]
    assert_close(images_of("r"), [alone(pipe, seed, **call) for seed, call in enumerate(calls)])

    picture = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 9).convert("RGB")
    picture.save("in.png")
    cli.run(*flags, "--arg", "image=in.png", "--out", "edited")
    pipe = diffusers.StableDiffusionImg2ImgPipeline(
        **pipe.components, requires_safety_checker=False
    )
    expected = [alone(pipe, seed, image=picture, **call) for seed, call in enumerate(calls)]
    assert_close(images_of("edited"), expected)
    for argument in ("num_images_per_prompt=2", "negative_prompt=[a, b]"):
        assert "With --inputs" in cli.run(*rows, "--model", "sd", "--arg", argument, status=2).err


def test_an_unconditional_model_takes_seeds(cli):
    (pipe := BUILDERS["ddpm"]()).save_pretrained("ddpm")
    cli.run(*write("a.txt", 8, 5), "--model", "ddpm", "--out", "r")
    assert_close(images_of("r"), [alone(pipe, 8), alone(pipe, 5)])


def test_an_adaptive_threshold_never_sees_two_rows(cli, batch_sizes):
    Path("p.yaml").write_text("rules: [{cache_steps: {threshold: 0.2}}]")
    assert "threshold" in cli.run(*write("a.txt", 1, 2), "--profile", "p.yaml").out
    assert batch_sizes == [1, 1]


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (["red circle", "", "red cirkle"], ["--model", "demo"], "line 3: This model has no label"),
        ([1, 1001], [], "line 2: The label 1001 is outside"),
        ([1], ["--label", 1], "--inputs takes the place of --label"),
        ([1], ["--inputs", "absent.csv"], "Cannot read --inputs absent.csv"),
        ([1], ["--resume"], "no run of --inputs here yet"),
        ([1], ["--min-speedup", "nan"], "--min-speedup must be"),
    ],
)
def test_refusals_come_before_the_model_loads(cli, monkeypatch, lines, flags, message):
    monkeypatch.setattr(subject, "load_source", None)
    assert message in cli.run(*write("a.txt", *lines), *flags, status=2).err
    assert not Path("runs").exists()


def test_a_refused_first_call_leaves_no_folder(cli):
    sd_that_reads().save_pretrained("sd")
    cli.run(*write("a.txt", "a cat"), "--model", "sd", "--size", 17, "--out", "r", status=2)
    assert not Path("r").exists()


def test_no_batch_outlives_the_next(cli, monkeypatch):
    made, most, record = [], [], Caller.record

    def watched(self):
        most.append(sum(reference() is not None for reference in made))
        outputs, seconds = record(self)
        made.append(weakref.ref(outputs.frames))
        return outputs, seconds

    monkeypatch.setattr(Caller, "record", watched)
    flags = "--profile", "stock", "--guidance", 1, "--batch", 1, "--steps", 1, "--check", "--json"
    printed = cli.run(*write("a.txt", *range(10)), *flags).json
    assert len(made) == 22
    assert max(most) <= 2  # The batch before, and the second request.
    assert (printed["inputs"]["batch"], len(printed["gate"]["diff"]["rows"])) == (1, 8)


def test_resuming_after_a_kill(cli, batch_sizes):
    rows = write("a.txt", *range(7))
    flags = "run", "--model", cli.model, "--steps", 2, "--device", "cpu", *rows, "--batch", 2
    [(status, _, _)] = in_processes(1, *flags, "--out", "r", killed_at="000004-000005")
    assert status == -signal.SIGKILL
    assert len(list(Path("r/batches").glob(".partial-*"))) == 1
    before = batches_in("r")
    assert "it has 4 of 7 rows" in cli("diff", status=2).err
    assert "--resume" in cli(*flags, "--out", "r", status=2).err

    cli(*flags, "--resume", "--batch", 3)
    assert batch_sizes == [3]
    assert before.items() < batches_in("r").items()
    assert sorted(path.name for path in Path("r/batches").iterdir()) == [*before, "000004-000006"]
    cli(*flags, "--resume")
    assert batch_sizes == [3]
    cli(*flags, "--out", "whole", "--resume", "--batch", 7)
    assert_close(images_of("r"), images_of("whole"))
    assert cli("diff", "whole", "r", "--json").json["many"]["count"] == 7


def test_resuming_passes_over_a_later_ordinary_run(cli):
    flags = *write("a.txt", 1, 2), "--batch", 1
    folder = cli.run(*flags, "--json").json["folder"]
    shutil.rmtree(f"{folder}/batches/000001-000001")
    cli.run()
    cli.run(*flags, "--resume")
    assert len(images_of(folder)) == 2


def test_resuming_something_else_is_refused(cli, monkeypatch):
    flags = *write("a.txt", 1, 2), "--out", "r", "--resume", "--batch", 1
    cli.run(*flags)
    shutil.rmtree("r/batches/000001-000001")
    tiny_pipeline(seed=1).save_pretrained("other")
    for change, message in [
        (write("b.txt", 1, 3), "contents of the inputs file"),
        (("--profile", "stock"), "rules of the profile"),
        (("--seed", 1), "--seed: 0 against 1"),
        (("--steps", 3), "steps: 2 against 3"),
        (("--model", "other"), "weights:"),
    ]:
        assert message in cli.run(*flags, *change, status=2).err
    for held in ("r/.lock", "r/.lock-3"):
        with FileLock(held):
            assert "Another process" in cli.run(*flags, status=2).err
    monkeypatch.setenv("INFERENCE_OPTIMIZE", "off")
    assert "INFERENCE_OPTIMIZE" in cli.run(*flags, status=2).err
    assert list(batches_in("r")) == ["000000-000000"]


def test_two_ranks_share_the_rows_and_survive_a_kill(cli, monkeypatch):
    Path("skipped.yaml").write_text("{extends: auto, rules: [{parallel: {optional: true}}]}")
    rows = *write("a.txt", *range(11)), "--profile", "skipped.yaml"
    flags = "run", "--model", cli.model, "--steps", 2, "--device", "cpu", *rows, "--batch", 2
    first, second = in_processes(2, *flags, "--out", "r", killed_at="000006-000007")
    assert (first[0], second[0]) == (3, -signal.SIGKILL), first
    assert "--resume" in first[2]
    assert Path("r/.lock-1").exists()
    before = batches_in("r")
    assert [name[:6] for name in before] == ["000000", "000002", "000004", "000008"]

    first, second = in_processes(2, *flags, "--resume", "--check", "--json")
    assert (first[0], second) == (0, (0, "", "")), first
    assert json.loads(first[1])["gate"]["passed"]
    assert before.items() < batches_in("r").items()
    cli(*flags, "--out", "one")
    assert list(batches_in("r")) == list(batches_in("one"))
    assert_close(images_of("r"), images_of("one"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert "nothing to share" in cli.run(status=2).err


def test_ranks_that_split_flux_agree_on_a_stochastic_scheduler(cli):
    pipe = BUILDERS["flux"]()
    pipe.scheduler.register_to_config(stochastic_sampling=True)
    pipe.save_pretrained("flux")
    flags = "run", "--model", "flux", "--steps", 2, "--size", 16, "--device", "cpu"
    flags += write("a.txt", "a cat", "a dog")
    first, second = in_processes(2, *flags, "--profile", "parallel", "--out", "r")
    assert (first[0], second[:2]) == (0, (0, "")), first
    assert "split across 2 ranks" in first[1]
    cli(*flags, "--profile", "stock", "--batch", 1, "--out", "alone")
    assert_close(images_of("r"), images_of("alone"))


def test_diff_shows_the_worst_rows(cli):
    flags = *write("a.txt", "", *range(12)), "--steps", 1, "--profile", "stock"
    cli.run(*flags, "--batch", 5, "--out", "a")
    cli.run(*flags, "--batch", 4, "--out", "b")
    for batch, row, error in (("000008-000011", 2, 0.2), ("000004-000007", 1, 0.05)):
        arrays = outputs_in(f"b/batches/{batch}")
        arrays["images"][row] += error
        save_file(arrays, f"b/batches/{batch}/outputs.safetensors")
    for folders in (["a", "b"], ["b"]):
        found = cli("diff", *folders, "--json", status=1).json
        assert (found["many"]["failed"], found["many"]["numbers"][:2]) == (2, [10, 5])
        assert found["worst"]["psnr"] == pytest.approx(-20 * np.log10(0.2), abs=0.01)
    shown = cli("diff", "a", "b", status=1).out
    assert all(text in shown for text in ("2 of 12 rows", "10 (line 12) label 10", "000008-000011"))
    assert Path("b/diff.png").is_file()
    assert "one batch" in cli("diff", "b", "--reference", "float32", status=2).err
    cli.run(*write("c.txt", *range(11), 0), "--steps", 1, "--out", "c")
    assert "row 11: labels" in cli("diff", "a", "c", status=2).err
    assert "12 against none" in cli("diff", "a", "a/batches/000000-000004", status=2).err


def test_a_stored_version_2_run_opens_and_damage_is_named(cli):
    run = open_run(STORED)
    assert (run.record.format_version, run.record.rows.count) == (2, 3)
    assert [batch.record.inputs.seeds for batch in open_batches(run)] == [[0, 40], [2]]
    shutil.copytree(STORED, "copy")
    assert "identical" in cli("diff", STORED, "copy").out
    last = Path("copy/batches/000002-000002/outputs.safetensors")
    assert load_file(last)["images"].shape == (1, 3, 16, 16)
    last.write_bytes(last.read_bytes()[:100])
    assert "with --resume" in cli("diff", STORED, "copy", status=2).err


def test_the_gate(cli, monkeypatch):
    def lasting(self):
        return 1.0 if type(self.pipe) is diffusers.DiTPipeline else 0.5

    monkeypatch.setattr(Caller, "time", lasting)
    printed = cli.run("--check", "--json").json
    assert printed["benchmark"] is None
    assert (printed["gate"]["passed"], printed["gate"]["diff"]["passed"]) == (True, True)
    assert "gate is passed: 2.00x" in cli.run("--check", "--min-speedup", 2).out
    gate = cli.run(*write("a.txt", 1, 2), "--min-speedup", 2.01, "--json", status=1).json["gate"]
    assert gate["failures"] == ["the speed-up of 2 is below --min-speedup 2.01"]
    assert gate["diff"] is None

    break_the_rewrite(monkeypatch)
    assert "gate is missed: the denoiser" in cli.run("--check", status=1).out
    assert "gate is missed: the denoiser" in cli.run("--min-speedup", 1, status=1).out


@pytest.mark.parametrize(("target", "status"), [(1.9, 0), (2.1, 1)])
@pytest.mark.parametrize("busy", [range(5), range(1, 5), range(11, 99), range(12), range(6, 13)])
def test_a_load_that_comes_or_goes_does_not_move_the_gate(cli, monkeypatch, busy, target, status):
    calls = itertools.count()

    def lasting(self):
        seconds = 1.0 if type(self.pipe) is diffusers.DiTPipeline else 0.5
        return seconds * (4 if next(calls) in busy else 1)

    monkeypatch.setattr(Caller, "time", lasting)
    printed = cli.run("--min-speedup", target, "--repeats", 1, "--json", status=status).json
    assert (printed["gate"]["speedup"], printed["gate"]["notes"]) == (2, [])


def test_a_speed_up_within_noise_of_the_gate_gets_more_rounds_and_a_note(cli, monkeypatch):
    seconds = itertools.cycle([1.0, 1.01, 0.99])
    monkeypatch.setattr(Caller, "time", lambda self: next(seconds))
    printed = cli.run("--min-speedup", 0.999, "--repeats", 1, "--json").json
    assert len(printed["benchmark"]["stock"]["seconds"]) == 18
    assert "within noise of 0.999" in printed["gate"]["notes"][0]


@pytest.mark.parametrize("seconds", [[1] * 5 + [4] * 3, [4] * 2 + [1] * 6])
def test_with_no_room_for_two_models_stock_is_timed_before_and_after(cli, monkeypatch, seconds):
    clock, loaded, load = iter([seconds[0], *seconds]), [], subject.load_source

    def load_alone(*args, **kwargs):
        collect()
        assert not any(reference() for reference in loaded)
        pipe = load(*args, **kwargs)
        loaded.append(weakref.ref(pipe.transformer))
        return pipe

    monkeypatch.setattr(subject, "load_source", load_alone)
    monkeypatch.setattr(Caller, "time", lambda self: next(clock))
    Path("limit").write_text("1000000\n")
    monkeypatch.setattr("optpipe.measure.memory._CONTAINER_LIMITS", [Path("limit")])
    shown = cli.run("--profile", "stock", "--min-speedup", 2, "--repeats", 1, status=1).out
    assert "the speed-up of 1 is below" in shown
    assert f"{seconds[0]} s before optimizing and {seconds[-1]} s after" in shown


def test_the_gate_on_a_finished_folder(cli, monkeypatch):
    monkeypatch.setattr(Caller, "time", lambda self: 1.0)
    flags = *write("a.txt", 1, 2), "--batch", 1, "--out", "r", "--resume"
    shown = cli.run(*flags, "--min-speedup", 1).out
    assert "Only the first batch was compared" in shown
    assert "he outputs agree" not in shown
    assert "No row was left" not in shown
    assert "no row left to make" in cli.run(*flags, "--check", status=2).err

    arrays = outputs_in("r/batches/000001-000001")
    arrays["images"][0, 0, 0, 0] = np.nan
    save_file(arrays, "r/batches/000001-000001/outputs.safetensors")
    versions = execute.identity.versions()
    monkeypatch.setattr(execute.identity, "versions", lambda: versions | {"diffusers": "9"})
    break_the_rewrite(monkeypatch)
    printed = cli.run(*flags, "--min-speedup", 1, "--json", status=1).json
    assert printed["gate"]["failures"][0].startswith("the denoiser's error")
    assert printed["gate"]["failures"][-1] == "NaN or infinity in batch 000001-000001"
    assert f"diffusers {versions['diffusers']} (now 9)" in printed["notes"][-2]
    assert "No row was left to make" in printed["notes"][-1]
