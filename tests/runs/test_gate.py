"""The gate's whole verdict, what is saved of it, and which run a command takes."""

import json
from pathlib import Path

import pytest

from optpipe.errors import InputError
from optpipe.paths import without_folders
from optpipe.profile import load_profile
from optpipe.runs import folder
from optpipe.runs.request import Request
from optpipe.runs.second import PROMPTS, other_prompts
from optpipe.tune.unseen import CheckingBench
from tests.support.cli_harness import cli_fixture, outputs_in  # noqa: F401
from tests.support.wrong_images import mistaken, mistakes_fixture  # noqa: F401

ROWS = ("--inputs", "rows.txt", "--batch", 2, "--out", "many")


@pytest.fixture(autouse=True)
def rows(cli):
    Path("rows.txt").write_text("0\n1\n2\n3\n")


def page(cli, *runs):
    cli("report", *runs, "--out", "page.html")
    return Path("page.html").read_text()


def test_one_batch_of_inputs_gets_a_second_request(cli):
    flags = *ROWS, "--batch", 4, "--check", "--json", *mistaken("stale_noise")
    gate = cli.run(*flags, status=1).json["gate"]
    assert gate["diff"]["passed"]
    assert gate["second"]["seed"] == 4
    assert gate["failures"][0].startswith("on a second request")


def test_a_second_prompt_is_never_the_first():
    assert PROMPTS[0] not in other_prompts(PROMPTS[:1])
    assert all(map(str.__ne__, PROMPTS, other_prompts(PROMPTS)))


def test_a_benchmark_compares_with_a_model_that_was_never_optimized(cli):
    result = cli.run("--benchmark", "--repeats", 1, *mistaken("swapped"), status=1)
    assert "differ from stock" in result.out


def test_explain_stops_at_a_rule_that_cannot_be_undone(cli):
    flags = "--model", cli.model, "--steps", 2, "--device", "cpu", *mistaken("bias")
    assert "did not bring back the stock weights" in cli("explain", *flags, status=3).err


@pytest.mark.parametrize("how", ["stale_noise", "stale_labels"])
def test_tune_sees_a_rule_that_keeps_something_of_the_searchs_call(cli, how):
    request, auto = Request(model=str(cli.model), device="cpu", steps=2), load_profile("auto")
    bench, stale = CheckingBench(request, auto, ()), load_profile(mistaken(how)[1])
    assert bench.judge(stale).psnr > 60
    assert max(quality.psnr for quality in bench.judge_unseen(stale)) < 60
    assert min(quality.psnr for quality in bench.judge_unseen(auto)) > 60


def test_the_report_shows_the_gates_verdict_and_not_only_the_diffs(cli):
    cli.run("--check", "--min-speedup", 1000, "--repeats", 1, "--out", "slow", status=1)
    saved = json.loads(Path("slow/gate.json").read_text())
    assert (saved["format_version"], saved["passed"], saved["second"]["failures"]) == (1, False, [])
    cli("diff", "slow")
    assert "Failed: the speed-up of" in page(cli, "slow")


def test_strict_fails_on_a_fallback_and_keeps_the_run(cli, monkeypatch):
    assert "no fallback" in cli.run("--strict", "--out", "fast").out
    assert "no call fell back" in page(cli, "fast")
    monkeypatch.setattr("optpipe.families.dit.sampler.is_hooked", lambda model: True)
    cli.run("--out", "lenient")
    assert "transformer has a hook." in cli.run("--strict", "--out", "slow", status=1).out
    assert outputs_in("slow")["images"].size


def test_a_bare_diff_takes_the_latest_run_though_the_cache_is_read_only(cli, monkeypatch, tmp_path):
    cli.run()
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPTPIPE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    cli.run("--out", "newer")
    assert folder.latest_run() == Path("newer").resolve()
    monkeypatch.setattr(folder, "RUNS", tmp_path / "file" / "runs")
    with pytest.raises(InputError, match="Name the run"):
        folder.latest_run()


@pytest.mark.parametrize("name", ["outputs.safetensors", "steps.safetensors", "run.json", "*.png"])
def test_resume_makes_a_damaged_batch_again(cli, name):
    cli.run(*ROWS, "--strict")
    first, second = (min(batch.glob(name)) for batch in sorted(Path("many/batches").iterdir()))
    before, untouched = outputs_in(second.parent)["images"], first.stat().st_mtime_ns
    second.write_bytes(second.read_bytes()[:40])
    assert "000002-000003 is damaged" in cli.run(*ROWS, "--resume").err
    assert (outputs_in(second.parent)["images"] == before).all()
    assert second.stat().st_size > 40
    assert first.stat().st_mtime_ns == untouched
    assert not Path("many/gate.json").exists()


def test_resuming_a_finished_run_does_not_clear_its_failed_gate(cli):
    flags = *ROWS, "--resume", "--strict"
    cli.run(*flags)
    cli.run(*flags)
    cli.run(*flags, "--min-speedup", 1000, "--repeats", 1, status=1)
    saved = Path("many/gate.json").read_text()
    assert "below --min-speedup 1000" in cli.run(*flags, status=1).out
    assert Path("many/gate.json").read_text() == saved


def test_a_run_that_an_earlier_auto_began_is_resumed(cli):
    Path("earlier.yaml").write_text("{extends: auto, rules: [compile_blocks: {enabled: false}]}")
    cli.run(*ROWS, "--profile", "earlier.yaml")
    max(Path("many").rglob("outputs.safetensors")).unlink()
    cli.run(*ROWS, "--resume", "--profile", "auto")
    assert cli("diff", "many", "--json").json["many"]["count"] == 4


def test_resume_keeps_the_dtype_that_auto_once_meant(cli):
    cli.run(*ROWS, "--dtype", "bfloat16")
    max(Path("many").rglob("outputs.safetensors")).unlink()
    assert cli.run(*ROWS, "--resume", "--json").json["inputs"]["model"]["dtype"] == "bfloat16"


def test_what_is_passed_on_names_no_local_folder(cli, tmp_path):
    one, two = tmp_path / "my runs" / "one", tmp_path / "my runs" / "two"
    for run in (one, two):
        cli.run("--out", run)
    cli("diff", one, two)
    shared = [page(cli, two, "--baseline", one).encode(), *map(Path.read_bytes, two.glob("*.png"))]
    assert not any(tmp_path.name.encode() in data or b"my runs" in data for data in shared)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Cannot write /home/ann/runs/a.png: full.", "Cannot write a.png: full."),
        ("No such file: '/data/x/y.json'", "No such file: 'y.json'"),
        (r"C:\Users\ann\model ran stock", "model ran stock"),
        ("org/model at 3/4, and/or https://example.org/a/b", None),
    ],
)
def test_messages_lose_their_folders(message, shown):
    assert without_folders(message) == (shown or message)
