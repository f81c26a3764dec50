"""`tune`. Quality is really measured; time follows from the rules."""

import itertools
import json
import multiprocessing
import re
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optpipe.cli.tune_command import parse_bytes
from optpipe.errors import InputError, OptpipeError
from optpipe.measure.rounds import Side
from optpipe.measure.worker import Failed, OutOfTime, Worker
from optpipe.profile import load_profile, shipped_profiles
from optpipe.runs.request import Request
from optpipe.tune import strategy
from optpipe.tune.command import run_command
from optpipe.tune.records import Candidate, Finalist, Quality, Trial
from optpipe.tune.search import _fastest
from optpipe.tune.unseen import CheckingBench
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.light_bench import LightBench
from tests.support.models import tiny_pipeline
from tests.support.text_harness import save_llama
from tests.support.tune_harness import (
    InProcess,
    profile_file,
    time_by_rules,
)

NARROW = "--skip", "cache_steps", "--skip", "quantize", "--skip", "fuse_kernels"
OUTER_BLOCKS = [rf"^transformer\.transformer_blocks\.{n}$" for n in (0, 2)]


def cost(rules):
    """Every rule helps, and the more so the more it skips or narrows."""
    seconds, size = 0.9 ** len(rules), 100 * 2**20
    if cache := rules.get("cache_steps"):
        seconds *= 0.4 + 0.5 * (len(cache.schedule) or 1) / (sum(cache.schedule) or 1)
    if quantize := rules.get("quantize"):
        seconds *= 0.7 + 0.02 * len(quantize.exclude)
        size //= 2
    return seconds, size


@pytest.fixture
def tune(cli, monkeypatch):
    monkeypatch.setattr("optpipe.tune.search.Worker", InProcess)
    monkeypatch.setattr("gc.collect", lambda: 0)
    few = {name: shipped_profiles()[name] for name in ("auto", "dit_fast", "static", "llm_int8")}
    monkeypatch.setattr("optpipe.tune.search.shipped_profiles", few.copy)

    def tune(*flags, model=("--model", cli.model, "--steps", 2), cost=cost, status=0):
        Path("best.yaml").unlink(missing_ok=True)
        tune.visits = time_by_rules(monkeypatch, cost)
        quick = *model, "--device", "cpu", "--dtype", "float32", "--skip", "compile", "--json"
        tune.result = cli("tune", *quick, *flags, status=status)
        return tune.result.json if status < 2 else None

    return tune


def judge_by_rules(monkeypatch, searched, unseen=None):
    def quality(psnr, profile):
        decibels = psnr({rule.name: rule for rule in profile.rules})
        return Quality(10 ** (-decibels / 20), float(decibels))

    monkeypatch.setattr(CheckingBench, "judge", lambda _, p: quality(searched, p))
    monkeypatch.setattr(
        CheckingBench, "judge_unseen", lambda _, p: [quality(unseen or searched, p)]
    )


def test_run_and_diff_accept_the_winner(cli, tune, device, monkeypatch):
    monkeypatch.setattr("optpipe.tune.search.FINALISTS", 1)
    skipped = ["quantize", "fuse_kernels", "concat_qkv"] + ["cuda_graph"] * (device == "cpu")
    flags = [word for rule in skipped for word in ("--skip", rule)]
    found = tune("--min-psnr", 12, "--steps", 3, "--device", device, *flags)
    assert "cache_steps" in found["winner"]["rules"]
    assert Path("best.yaml").read_text().startswith("# Found by")
    assert load_profile("best.yaml").tolerance.min_psnr == 12
    cli("run", "--profile", "best.yaml", "--steps", 3, "--device", device)
    diff = cli("diff", "--json").json
    (winner,) = (trial for trial in found["trials"] if trial["candidate"] == found["winner"])
    assert diff["worst"]["psnr"] == pytest.approx(winner["quality"]["psnr"], abs=0.1)


def test_text_is_bounded_by_kl(cli, tune, device, monkeypatch):
    call = "--prompt", "Once upon", "--max-new-tokens", 2, "--device", device
    model = "--model", save_llama(Path("llama"))
    only = "--skip", "simplify_blocks", "--skip", "preallocate_cache", "--skip", "concat_qkv"
    monkeypatch.setattr(strategy, "MAX_LAYER_GROUPS", 2)
    found = tune("--max-kl", 0.5, *call, *only, model=model)
    assert "quantize" in found["winner"]["rules"]
    cli("run", "--profile", "best.yaml", *call)
    assert 0 < cli("diff", "--json").json["worst"]["kl"] <= 0.5
    assert tune(*call, *only, model=model)["winner"]["rules"] == {}


def test_it_finds_the_layers_to_leave_and_how_much_to_cache(tune, monkeypatch):
    needed = [
        f"transformer.transformer_blocks.{n}.{k}"
        for n in (0, 1)
        for k in ("ff.net.2", "attn1.to_out.0")
    ]

    def psnr(rules):
        decibels = 60
        if quantize := rules.get("quantize"):
            decibels -= (
                30
                * sum(not any(re.search(p, n) for p in quantize.exclude) for n in needed)
                / 4
                * 1.9
            )
        if cache := rules.get("cache_steps"):
            decibels -= 30 * (len(cache.schedule) < 8)
        return decibels

    judge_by_rules(monkeypatch, psnr)
    rules = tune("--min-psnr", 50, "--steps", 16, "--skip", "fuse_kernels")["winner"]["rules"]
    gaps = rules["cache_steps"]["schedule"]
    assert (len(gaps), sum(gaps)) == (8, 16)
    assert all(any(re.search(p, path) for p in rules["quantize"]["exclude"]) for path in needed)


@pytest.mark.parametrize(
    ("is_accurate", "options"),
    [
        (lambda rule: True, {}),
        (lambda rule: rule.first_steps > 1, {"first_steps": 2}),
        (lambda rule: rule.exclude, {"exclude": OUTER_BLOCKS}),
        (
            lambda rule: rule.exclude and rule.first_steps,
            {"exclude": OUTER_BLOCKS, "first_steps": 1},
        ),
        (None, None),  # These 16 tokens are too few, which only the call shows.
    ],
)
def test_it_finds_what_attention_must_keep_in_16_bits(tune, monkeypatch, is_accurate, options):
    def judge(_, profile):
        rule = next((rule for rule in profile.rules if rule.name == "quantize_attention"), None)
        decibels = 60 if rule is None or is_accurate(rule) else 30
        return Quality(10 ** (-decibels / 20), float(decibels), fp8_attentions=rule and 1)

    tiny_pipeline(num_layers=3).save_pretrained("three")
    monkeypatch.setattr("optpipe.tune.search.shipped_profiles", lambda: {"auto": {"rules": []}})
    monkeypatch.setattr(
        "optpipe.runs.identity.hardware", lambda _: {"device": "cuda:0", "name": "GPU"}
    )
    if is_accurate:
        monkeypatch.setattr(CheckingBench, "judge", judge)
        monkeypatch.setattr(CheckingBench, "judge_unseen", lambda *args: [judge(*args)])
    found = tune("--min-psnr", 50, *NARROW, model=("--model", "three", "--steps", 8))
    assert "quantize_attention" in found["trials"][0]["candidate"]["rules"]
    assert found["winner"]["rules"].get("quantize_attention") == options


def test_it_steps_back_when_unseen_inputs_fail(tune, monkeypatch):
    judge_by_rules(monkeypatch, lambda _: 90, lambda rules: 20 if "concat_qkv" in rules else 90)
    found = tune(*NARROW)
    assert "unseen" in found["finalists"][0]["rejection"]
    assert list(found["winner"]["rules"]) == ["simplify_blocks", "hoist_conditioning"]


def test_it_steps_back_to_a_far_milder_schedule(tune, monkeypatch):
    def psnr(rules):
        return 20 if "cache_steps" in rules and len(rules["cache_steps"].schedule) < 7 else 90

    judge_by_rules(monkeypatch, lambda _: 90, psnr)
    found = tune("--steps", 10, "--skip", "quantize", "--skip", "fuse_kernels")
    assert len(found["winner"]["rules"]["cache_steps"]["schedule"]) == 7


def test_the_unseen_inputs_are_others(cli):
    def inputs(prompts=(), **flags):
        bench = CheckingBench(Request(device="cpu", **flags), load_profile("stock"), prompts)
        return [one.caller.inputs for one in (bench, *bench._benches)]

    calls = inputs(model=str(cli.model), steps=1, labels=("3", "4"))
    assert len({call.seed for call in calls}) == 4
    assert len({label for call in calls for label in call.labels}) == 8
    text = {"model": str(save_llama(Path("llama"))), "max_new_tokens": 1}
    bench = CheckingBench(Request(prompts=("a",), **text), load_profile("stock"), tuple("bcde"))
    assert [one.caller.inputs.prompts for one in bench._benches] == [["b"], ["c"], ["d"], ["e"]]


def test_it_never_returns_something_slower_than_stock(tune, monkeypatch):
    judge_by_rules(monkeypatch, lambda _: 90)
    assert tune(*NARROW, cost=lambda rules: (1 + len(rules), 1))["winner"]["rules"] == {}
    assert load_profile("best.yaml").rules == ()
    luck = itertools.cycle([0.9, 0.9, 0.9, 1.1, 1.1])
    found = tune(*NARROW, "--fresh", cost=lambda rules: (next(luck) if rules else 1, 1))
    assert found["winner"]["rules"] == {}


def test_a_leader_in_doubt_gets_more_rounds(tune, monkeypatch):
    judge_by_rules(monkeypatch, lambda _: 90)
    seconds = itertools.chain([0.5, 2, 2], itertools.repeat(0.5))
    flags = *NARROW, "--skip", "simplify_blocks"
    found = tune(*flags, cost=lambda rules: (next(seconds) if rules else 1, 1))
    assert (len(found["stock"]["round_seconds"]), list(found["winner"]["rules"])) == (
        18,
        ["concat_qkv"],
    )


def test_a_cache_that_skips_no_step_cannot_win(tune, monkeypatch):
    monkeypatch.setattr("optpipe.tune.search.shipped_profiles", lambda: {"auto": {"rules": []}})
    idle = profile_file({"cache_steps": {"threshold": 1e-9, "first_steps": 1, "last_steps": 0}})
    found = tune(*idle, "--skip", "quantize")
    assert [trial["quality"]["skipped_steps"] for trial in found["trials"]] == [0]
    assert found["winner"]["rules"] == {}


def finalist(rule, times, *profiles):
    trial = Trial(rule, Candidate({rule: {}}), list(profiles))
    return trial, Finalist(rule, None), Side(times[0], 0, times, [])


@pytest.mark.parametrize(("seconds", "winner"), [([4, 4, 4, 4, 6, 6], 0), ([4] * 6, 1)])
def test_a_lossy_finalist_must_beat_the_lossless_one(seconds, winner):
    entries = [
        finalist(rule, times) for rule, times in (("concat_qkv", [5] * 6), ("quantize", seconds))
    ]
    assert _fastest(entries) == entries[winner][0].candidate


@pytest.mark.parametrize(("seconds", "winner"), [([4, 4, 4, 4, 6, 6], 0), ([4] * 6, 1)])
def test_a_tie_goes_to_the_shipped_profile(seconds, winner):
    entries = [finalist("concat_qkv", [5] * 6, "auto"), finalist("simplify_blocks", seconds)]
    assert _fastest(entries) == entries[winner][0].candidate


def test_the_run_command_survives_a_shell_and_stays_a_comment(tune):
    prompt = "it's $HOME\nrules: [x]\u2028\\n\x1b7"
    request = Request(layers=2, prompts=(prompt, "a b"), size=[8, 16], guidance=0.0, raw=True)
    command = run_command(request, Path("my best.yaml"))
    assert command.isprintable()
    words = subprocess.check_output(["bash", "-c", f"printf '%s|' {command}"]).decode()
    assert words == (
        f"optpipe|run|--profile|my best.yaml|--layers|2|--prompt|{prompt}|--prompt|a b|"
        "--guidance|0.0|--size|8x16|--raw|"
    )
    found = tune(*NARROW, "--skip", "simplify_blocks", "--skip", "concat_qkv", "--seed", 7)
    assert "--steps 2 --seed 7" in found["command"]
    assert f"\n#   {found['command']}\n" in Path("best.yaml").read_text()


def test_max_memory(tune, monkeypatch):
    def slower_if_narrow(rules):
        return cost(rules)[0] * (2 if "quantize" in rules else 1), cost(rules)[1]

    judge_by_rules(monkeypatch, lambda _: 90)
    monkeypatch.setattr(strategy, "MAX_LAYER_GROUPS", 2)
    flags = "--skip", "cache_steps", "--skip", "fuse_kernels"
    assert "quantize" not in tune(*flags, cost=slower_if_narrow)["winner"]["rules"]
    found = tune(*flags, "--max-memory", "60MiB", cost=slower_if_narrow)
    assert "quantize" in found["winner"]["rules"]
    assert tune(*flags, "--max-memory", "1MB", status=1)["out"] is None
    assert not Path("best.yaml").exists()


def test_it_goes_on_after_a_failure(tune, monkeypatch):
    judge_by_rules(monkeypatch, lambda _: 90)
    seen, stock_visits = itertools.count(), itertools.count()

    def failing(rules):
        passes_at_first = list(rules) == ["simplify_blocks", "hoist_conditioning"]
        late = passes_at_first and next(seen) > 0
        if not rules and next(stock_visits) in (0, 8):
            raise Failed("killed")
        if "concat_qkv" in rules or late:
            raise Failed("CUDA out of memory")
        return cost(rules)

    found = tune(*NARROW, *profile_file("simplify_blocks"), cost=failing)
    assert found["trials"][0]["failure"] == "CUDA out of memory"
    assert "CUDA out of memory" in [finalist["rejection"] for finalist in found["finalists"]]
    assert list(found["winner"]["rules"]) == ["simplify_blocks"]


def test_it_resumes_only_its_own_search(cli, tune, monkeypatch):
    judge_by_rules(monkeypatch, lambda _: 90)
    whole = tune(*NARROW)
    assert "variant" not in whole["setup"]["inputs"]["model"]  # Or no stored search would resume.
    uninterrupted, visits = len(tune.visits), itertools.count()

    def interrupting(rules):
        if next(visits) == 5:
            raise KeyboardInterrupt
        return cost(rules)

    tune(*NARROW, "--fresh", cost=interrupting, status=130)
    saved = Path(whole["folder"], "tune.json")
    assert len(json.loads(saved.read_text())["trials"]) == 2
    assert tune(*NARROW)["trials"] == whole["trials"]
    assert len(tune.visits) == uninterrupted - 4

    saved.write_text(saved.read_text()[:99])
    tune(*NARROW, status=2)
    assert "Add --fresh" in tune.result.err
    brief = "--skip", "simplify_blocks"
    folders = {whole["folder"], tune(*NARROW, "--seed", 1, *brief)["folder"]}
    monkeypatch.setattr("platform.node", lambda: "another")
    folders.add(tune(*NARROW, *brief)["folder"])
    tiny_pipeline(seed=1).save_pretrained(cli.model)
    folders.add(tune(*NARROW, *brief)["folder"])
    assert len(folders) == 4


def test_the_budget_ends_the_search(tune, monkeypatch):
    judge_by_rules(monkeypatch, lambda _: 90)
    monkeypatch.setattr("optpipe.tune.trials.monotonic", lambda: len(tune.visits))
    found = tune(*NARROW, "--budget", 3)
    assert (len(found["trials"]), found["cut_short"]) == (1, True)
    assert found["winner"]["rules"]
    assert len(tune(*NARROW, "--budget", 3)["trials"]) == 2
    unmeasured = tune(*NARROW, "--budget", 0, "--fresh")
    assert "before any candidate was measured" in Path(unmeasured["out"]).read_text()


def test_a_worker_is_replaced_after_it_fails(tmp_path, capfd):
    (model := tmp_path / "model").write_text("first")
    profile = load_profile("turbo")
    with closing(Worker(partial(LightBench, model))) as worker:
        process, echoed = worker.ask("echo", profile)
        assert echoed == profile
        with pytest.raises(InputError, match="no site"):
            worker.ask("refuse")
        assert worker.ask("echo", 0)[0] == process
        for method, message in ("die", "killed"), ("allocate", "MemoryError"):
            with pytest.raises(Failed, match=message):
                worker.ask(method)
        with pytest.raises(OutOfTime):
            worker.ask("hang", seconds=0.01)
        assert multiprocessing.active_children() == []
        model.write_text("second")
        with pytest.raises(OptpipeError, match="changed during the search"):
            worker.ask("echo", 0)
    assert capfd.readouterr().out == ""


@pytest.mark.gpu
def test_a_whole_search_in_a_real_worker(cli):
    flags = "--min-psnr", 25, "--steps", 6, "--skip", "compile", "--rounds", 6
    found = cli("tune", *flags, "--json").json
    assert [trial for trial in found["trials"] if trial["failure"]] == []
    cli("run", "--profile", "best.yaml", "--steps", 6)
    cli("diff")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-kl 1", "Use --min-psnr"),
        ("--min-psnr nan", "finite"),
        ("--budget -1", "from 0 up"),
        ("--max-memory 20", "20GiB"),
        ("--skip quantise", "Did you mean 'quantize'"),
        ("--check-prompt a", "Give both"),
        ("--out ../model", "another --out"),
    ],
)
def test_bad_flags(tune, flags, message):
    tune(*flags.split(), status=2)
    assert message in tune.result.err


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 10**6), st.sampled_from([("GiB", 2**30), (" gb", 10**9), ("M", 2**20)]))
def test_sizes(number, unit):
    assert parse_bytes(f"{number}{unit[0]}") == number * unit[1]
