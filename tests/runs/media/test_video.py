"""Every command on pipelines that return frames. The stock pipeline is the oracle."""

import base64
import errno
import io
import json
import re
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import av
import diffusers
import numpy as np
import pytest
import torch
from diffusers.utils import load_image
from PIL import Image
from safetensors.numpy import save_file

from optpipe.families.wan.fused import FusedWan
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.runs import spool, subject
from optpipe.runs.folder import open_batches, open_run
from optpipe.runs.media import input_images, kind, mp4, products
from tests.support.cli_harness import outputs_in
from tests.support.saved_pipelines import BUILDERS, models_fixture  # noqa: F401
from tests.support.tune_harness import plug_in_fixture, profile_file  # noqa: F401

STOCK, SHORT = ("--profile", "stock"), ("--frames", 5)


@pytest.fixture(autouse=True)
def without_collecting(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of these tests' time.


def decoded(content):
    with av.open(io.BytesIO(content)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        return np.array(frames).transpose(0, 3, 1, 2) / 255, file.streams.video[0].average_rate


def stock_result(pipe, prompts=("a cat",), **arguments):
    call = {"width": 64, "height": 32, "num_inference_steps": 2, "output_type": "pt"}
    generator = torch.Generator().manual_seed(0)
    return pipe(**seeded_prompt(pipe, prompts), **call, generator=generator, **arguments)[0].numpy()


def save_noise(path, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype="u1")).save(
        path
    )
    return load_image(path)


def as_class(name, pipe, **settings):
    return getattr(diffusers, name)(**pipe.components, **settings)


@pytest.mark.parametrize(
    ("name", "fps"), [("wan", 16), ("wan_ti2v", 24), ("cogvideox", 8), ("ltx", 25), ("hunyuan", 15)]
)
def test_the_frames_are_stocks_and_play_at_the_models_rate(models, name, fps):
    flags = "--prompt", "dog", "--frames", 9, "--out", "run", "--json"
    record = models.run(name, *STOCK, *flags).json
    assert (record["kind"], record["format_version"]) == ("video", 3)
    expected = stock_result(BUILDERS[name](), ["a cat", "dog"], num_frames=9)
    np.testing.assert_allclose(outputs_in("run")["frames"], expected, atol=1e-5)
    frames, rate = decoded(Path("run/001-dog.mp4").read_bytes())
    assert (frames.shape, rate) == (expected.shape[1:], fps)


@pytest.mark.parametrize("size", [(64, 32), (33, 17), (1281, 721)])
def test_an_mp4_is_what_players_take_and_keeps_its_colours(size):
    colours = (200, 30, 30), (30, 200, 30), (0, 0, 0), (255, 255, 255)
    content = mp4.encode([Image.new("RGB", size, colour) for colour in colours], 12, title="\udc80")
    with av.open(io.BytesIO(content)) as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.codec_tag) == ("h264", "yuv420p", "avc1")
        assert (codec.width, codec.height) == tuple(side + side % 2 for side in size)
    assert content.index(b"moov") < content.index(b"mdat")
    np.testing.assert_allclose(decoded(content)[0][..., -1, -1] * 255, colours, atol=4)
    assert [end for end in range(len(content) + 1) if mp4.is_whole(content[:end])] == [len(content)]


def test_diff_names_the_worst_frame_and_the_report_plays_both_sides(models):
    for name in "ab":
        models.run("wan", *STOCK, "--frames", 13, "--fps", 24, "--out", name)
        frames = np.full_like(outputs_in(name)["frames"], 0.25)
        frames[0, 7] += 0.5 * (name == "b")
        save_file({"frames": frames}, f"{name}/outputs.safetensors")
    said = models("diff", "a", "b", status=1).out
    assert "PSNR 6.02 dB in frame 7" in said and "The worst frame is 7 of row 0" in said
    saved = json.loads(Path("b/diff.json").read_text())
    assert (saved["format_version"], saved["worst"]["frame"]) == (2, 7)
    with Image.open("b/diff.png") as strip:
        assert strip.info["Rows"] == "-1 -1 0:7 -1 -1"

    for flags, sides in (["b"], 2), (["b", "--baseline", "a"], 2), (["a"], 1):
        models("report", *flags)
        page = Path("report.html").read_text()
        (source,) = re.findall('<video src="data:video/mp4;base64,(.*?)"', page)
        frames, rate = decoded(base64.b64decode(source))
        assert (len(frames), rate, "The worst frame, 7" in page) == (13, 24, sides == 2)
        levels = [side[6:8].mean((1, 2, 3)) for side in np.split(frames, sides, axis=3)]
        np.testing.assert_allclose(levels, [[0.25, 0.25], [0.25, 0.75]][:sides], atol=0.02)
    Path("b/diff-000.mp4").write_bytes(Path("b/diff-000.mp4").read_bytes()[:-1])
    models("report", "b")
    (source,) = re.findall('base64,(.*?)" controls', Path("report.html").read_text())
    assert len(decoded(base64.b64decode(source))[0]) == 13
    models.run("wan", *STOCK, *SHORT, "--fps", 24, "--out", "c")
    assert "frames: 13 against 5" in models("diff", "a", "c", status=2).err
    models.run("wan", *STOCK, *SHORT, "--fps", 8, "--out", "slower")
    shown = models("diff", "c", "slower").out
    assert "--fps differs (24 against 8)" in shown and "are identical" in shown


def test_two_experts_are_judged_and_a_fault_in_the_second_is_found(models, plug_in):
    flags = *SHORT, "--steps", 4, "--check", "--json"
    gate = models.run("two_experts", *flags, "--strict", "--dtype", "bfloat16").json["gate"]
    assert 0 < gate["diff"]["worst"]["steps"]["denoiser"] < 2
    wrong = profile_file({"wrong": {"path": "transformer_2.blocks.1.ffn.net.2"}})
    gate = models.run("two_experts", *flags, *wrong, status=1).json["gate"]
    assert re.match("the denoiser's error at step [34]", gate["failures"][0])
    blame = models("diff", "--blame", "--json", status=1).json["blame"]
    assert blame["departure"]["module"] == "transformer_2.blocks.1.ffn.net.2"


def test_where_the_experts_change_is_an_input(models):
    pipe = BUILDERS["two_experts"]()
    pipe.register_to_config(boundary_ratio=1.0, transformer=(None, None))
    pipe.transformer = None
    pipe.save_pretrained("late")
    models.run("two_experts", *STOCK, *SHORT, "--out", "a")
    models.run("two_experts", *STOCK, *SHORT, "--out", "b", "--model", "late")
    assert "boundary_ratio: 0.8 against 1.0" in models("diff", "a", "b", status=2).err


@pytest.mark.parametrize(
    ("name", "sibling"),
    [
        ("wan_i2v", lambda pipe: pipe),
        ("wan_ti2v", partial(as_class, "WanImageToVideoPipeline", expand_timesteps=True)),
        ("ltx", partial(as_class, "LTXImageToVideoPipeline")),
    ],
)
def test_an_image_makes_it_image_to_video(models, name, sibling):
    image = save_noise("a.png")
    models.run(name, *STOCK, "--frames", 9, "--arg", "image=a.png", "--out", "run")
    expected = stock_result(sibling(BUILDERS[name]()), image=image, num_frames=9)
    np.testing.assert_allclose(outputs_in("run")["frames"], expected, atol=1e-5)
    assert models("diff", "--json").json["identical"]


def test_a_video_file_makes_it_video_to_video(models, monkeypatch):
    Path("in.mp4").write_bytes(mp4.encode([save_noise("a.png", n) for n in range(5)], 8))
    flags = *STOCK, "--arg", "strength=1", "--arg"
    models.run("wan", *flags, "video=in.mp4", "--out", "run")
    pixels = (decoded(Path("in.mp4").read_bytes())[0] * 255).round().astype("u1")
    parts = BUILDERS["wan"]().components
    del parts["transformer_2"]
    video = [Image.fromarray(frame.transpose(1, 2, 0)) for frame in pixels]
    expected = stock_result(diffusers.WanVideoToVideoPipeline(**parts), video=video, strength=1)
    np.testing.assert_allclose(outputs_in("run")["frames"], expected, atol=1e-5)
    assert "cannot be used as a video" in models.run("wan", *flags, "video=a.png", status=2).err
    monkeypatch.setattr(input_images, "MAX_VIDEO_PIXELS", 4 * 64 * 64)
    assert "too long" in models.run("wan", *flags, "video=in.mp4", status=2).err


@pytest.mark.parametrize(
    ("name", "count", "own"),
    [
        ("klein", 1, {}),
        ("klein", 2, {}),
        ("qwen_edit", 1, {}),
        ("kontext", 1, {"max_area": 2048, "_auto_resize": False}),
    ],
)
def test_an_editing_pipeline_takes_its_reference_images(models, monkeypatch, name, count, own):
    module = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit"
    monkeypatch.setattr(f"{module}.calculate_dimensions", lambda *_: (64, 64, None))  # Not 1024.
    paths = ["a.png", "b.png"][:count]
    images = [save_noise(path, seed) for seed, path in enumerate(paths)]
    given = own | {"image": paths if count > 1 else paths[0]}
    flags = [f"--arg={key}={json.dumps(value)}" for key, value in given.items()]
    models.run(name, *flags, "--out", "run")
    expected = stock_result(BUILDERS[name](), image=images, **own)
    np.testing.assert_allclose(outputs_in("run")["images"], expected, atol=2e-3)


def test_a_video_keeps_its_rate_and_lost_frames_are_named(models):
    Path("in.mp4").write_bytes(mp4.encode([save_noise("a.png", n) for n in range(7)], 30))
    flags = *STOCK, "--arg", "video=in.mp4", "--arg"
    said = models.run("wan", *flags, "strength=1").out
    assert "30 fps" in said and "made 5 frames from the video's 7" in said
    assert "leaves none" in models.run("wan", *flags, "strength=0.1", status=2).err


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("wan", "--arg image=a.png", "trained on text alone"),
        ("hunyuan", "--arg image=a.png", "trained on text alone"),
        ("wan_i2v", "", "--arg image=FILE"),
        ("wan", "--arg num_frames=5", "Use --frames"),
        ("wan", "--frames 0", "from 1 to"),
        ("wan", "--arg video=a.png --frames 5", "takes no --frames"),
        ("two_experts", "--arg video=a.png", "would run only the first"),
        ("flux", "--frames 5", "--frames is for video"),
    ],
)
def test_what_cannot_be_made_is_refused_before_loading(models, monkeypatch, name, flags, message):
    monkeypatch.setattr(subject, "load_source", None)
    save_noise("a.png")
    assert message in models.run(name, *flags.split(), status=2).err


@pytest.mark.parametrize("name", ["StableAudio", "ShapE", "MarigoldDepth", "KandinskyV22Prior"])
def test_what_cannot_be_saved_is_refused_without_its_weights(models, name):
    Path("model_index.json").write_text(json.dumps({"_class_name": f"{name}Pipeline"}))
    Path("rows.txt").write_text("a\n")
    for command in "run --prompt a", "run --inputs rows.txt", "explain --prompt a":
        assert "holds only images, video" in models(*command.split(), "--model=.", status=2).err


def test_diffusers_own_image_and_video_pipelines_are_not_refused():
    tables = vars(diffusers.pipelines.auto_pipeline)
    for task in "TEXT2IMAGE", "IMAGE2IMAGE", "INPAINT", "TEXT2VIDEO", "IMAGE2VIDEO":
        for pipeline in tables[f"AUTO_{task}_PIPELINES_MAPPING"].values():
            assert products.makes_video(pipeline) or not task.endswith("VIDEO")
            products.check_can_keep(pipeline)


def test_without_pyav_a_run_stops_before_loading_and_a_diff_still_judges(models, monkeypatch):
    models.run("wan", *STOCK, *SHORT, "--out", "run")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in models("diff", "run", "--json").json["notes"][0]
    models.run("wan", *STOCK, "--frames", 1, "--out", "still")
    assert Path("still/000-a-cat.png").exists()
    monkeypatch.setattr(subject, "load_source", None)
    assert "pip install av" in models.run("wan", status=2).err


def test_rows_are_saved_one_by_one_and_a_video_cut_short_is_made_again(models, monkeypatch):
    monkeypatch.setattr(spool, "MAX_IN_MEMORY", 0)
    Path("rows.txt").write_text("a cat\ndog\n")
    flags = "run", "--model", models.folder("wan"), "--size", 32, "--steps", 2, *SHORT
    flags += "--inputs", "rows.txt", "--out", "run", "--resume"
    models(*flags)
    cut = Path("run/batches/000001-000001/000001-dog.mp4")
    cut.write_bytes(cut.read_bytes()[:-1])
    assert "000001-000001 is damaged" in models(*flags, "--check").err
    assert [batch.record.format_version for batch in open_batches(open_run(Path("run")))] == [3, 3]
    models("report", "run")
    assert Path("report.html").read_text().count("<span>optimized</span></small><p") == 2


def test_a_diff_holds_frames_and_no_clip(models, monkeypatch):
    clip = np.random.default_rng(0).random((1, 200, 3, 32, 64), np.float32)
    for name, frames in ("a", clip), ("b", clip + 1e-5):
        models.run("wan", *STOCK, *SHORT, "--out", name)
        save_file({"frames": frames}, f"{name}/outputs.safetensors")
    monkeypatch.setattr(spool, "MAX_IN_MEMORY", 0)
    monkeypatch.setattr(spool, "_PIECE", 2**12)
    monkeypatch.setattr(mp4, "encode", lambda pictures, fps: bytes(sum(1 for _ in pictures)))
    models("diff", "a", "a")  # For its imports.
    tracemalloc.start()
    try:
        models("diff", "a", "b")
        assert tracemalloc.get_traced_memory()[1] < clip.nbytes / 3
    finally:
        tracemalloc.stop()


def test_a_long_call_shows_its_steps_on_a_terminal_only(models, monkeypatch):
    monkeypatch.setattr(kind, "BAR_DELAY", 0)
    flags = *SHORT, "--benchmark", "--repeats", 1, "--strict"
    assert "step/s" not in models.run("wan", *STOCK, *SHORT).err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert models.run("wan", *flags).err.count("0/2 [00:00<?, ?step/s]") >= 8


def test_explain_measures_each_rule(models, monkeypatch):
    monkeypatch.setattr("optpipe.tune.bench.VISIT_CALLS", 1)
    flags = "--model", models.folder("wan"), "--prompt", "a", "--size", 16, "--steps", 1, *SHORT
    Path("one.yaml").write_text("rules: [concat_qkv]")
    found = models("explain", *flags, "--profile", "one.yaml", "--rounds", 6, "--json").json
    assert found["setup"]["inputs"]["frames"] == 5
    assert found["steps"][0]["quality"]["error"] < 1e-5


def test_a_call_that_is_kept_in_files_is_the_same(models, monkeypatch):
    flags = *STOCK, *SHORT, "--batch", 2, "--dtype", "bfloat16"
    models.run("wan", *flags, "--out", "memory")
    monkeypatch.setattr(spool, "MAX_IN_MEMORY", 15_000)  # One step fits.
    models.run("wan", *flags, "--out", "files")
    for name in "outputs.safetensors", "steps.safetensors":
        assert Path("memory", name).read_bytes() == Path("files", name).read_bytes()


@pytest.mark.parametrize("name", ["cogvideox", "ltx", "hunyuan"])
def test_other_layouts_are_judged_by_their_steps(models, plug_in, name):
    save_noise("a.png")
    flags = "--frames", 9, *(["--arg=image=a.png"] if name == "ltx" else [])
    models.run(name, *flags, *profile_file({"wrong": {"path": "transformer.proj_out"}}))
    steps = models("diff", "--json", status=1).json["worst"]["steps"]
    assert steps["denoiser"] > 4
    assert (steps["scheduler"], steps["vae"]) == (0, 0)


def test_the_demo_passes_the_gate_on_its_graphs(models, device, always_host_bound):
    flags = "--model", "demo-video", "--steps", 3, *SHORT, "--device", device
    found = models("run", *flags, "--check", "--strict", "--json").json
    assert found["stats"]["captures"] and found["gate"]["diff"]["worst"]["steps"]


def test_a_fault_in_the_fused_block_fails_the_demo_and_is_blamed(models, monkeypatch, caplog):
    def swapped(self, stream, norm, shift, scale, *layers, right=FusedWan._norm):
        return right(self, stream, norm, scale, shift, *layers)

    monkeypatch.setattr(FusedWan, "_norm", swapped)
    flags = "--model", "demo-video", "--steps", 1, "--size", 16, *SHORT, "--device", "cpu"
    models("run", *flags, *profile_file("simplify_blocks"), "--check", status=1)
    blame = models("diff", "--blame", "--json", status=1).json["blame"]
    assert blame["departure"]["module"].startswith("transformer.blocks.0")
    assert "slower path" not in caplog.text


def test_the_demos_default_length_is_not_blamed_on_the_user(models, monkeypatch):
    pytest.importorskip("ftfy")
    Path("in.mp4").write_bytes(mp4.encode([Image.new("RGB", (16, 16))] * 5, 8))
    flags = "--model", "demo-video", "--steps", 2, "--size", 16, "--arg", "video=in.mp4"
    assert "which has patches" in models("run", *flags, status=2).err
    monkeypatch.setattr("optpipe.runs.media.resolve._check_takes_video", id)
    said = models("run", *flags, status=3).err
    assert "--arg video" in said and "--frames" not in said


def test_a_full_disk_is_named_and_a_diff_keeps_its_verdict(models, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    models.run("wan", *STOCK, *SHORT, "--out", "run")
    monkeypatch.setattr(av, "open", full)
    assert "set TMPDIR" in models("diff", "run", "--json").json["notes"][0]
    monkeypatch.setattr(spool, "save", full)
    assert f"device: {Path.cwd() / 'b'}." in models.run("wan", *SHORT, "--out", "b", status=3).err
    monkeypatch.setattr(spool, "MAX_IN_MEMORY", 0)
    monkeypatch.setattr("tempfile.TemporaryFile", full)
    assert "set TMPDIR" in models.run("wan", *SHORT, status=3).err
