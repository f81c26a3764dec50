"""`explain` and `diff --blame`."""

import itertools
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from optpipe.measure.rounds import Visit, interleave, saving
from optpipe.profile import load_profile
from optpipe.runs.execute import prepare
from optpipe.runs.kinds import KINDS
from optpipe.runs.request import Request
from optpipe.tune import bench, blame, recorders
from tests.conftest import needs_fp8
from tests.support.cli_harness import break_the_rewrite, cli_fixture  # noqa: F401
from tests.support.text_harness import save_llama, shrink_random_llamas
from tests.support.tune_harness import plug_in_fixture, profile_file, time_by_rules  # noqa: F401

FEED_FORWARD = "transformer.transformer_blocks.1.ff.net.2"


@pytest.fixture(autouse=True)
def no_collecting(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([-1.0, 1.0, 1.0, 1.0, 1.0]), min_size=6, max_size=40))
def test_noise_is_the_sign_test(gains):
    found = saving([5.0] * len(gains), [5 - gain for gain in gains])
    assert found.within_noise == (binomtest(gains.count(1), len(gains)).pvalue > 0.05)


def test_a_drifting_machine_favours_no_side():
    clock, jitter = itertools.count(), random.Random(0)

    def visit(cost):
        return Visit(cost + 0.02 * next(clock) + jitter.uniform(0, 0.01), 0)

    first, same, quicker = interleave([1, 1, 0.9], visit, 9, lambda _: None)
    assert saving(first.round_seconds, same.round_seconds).within_noise
    assert not saving(same.round_seconds, quicker.round_seconds).within_noise


def test_explain_follows_the_engine(cli, device, monkeypatch, plug_in):
    jitter = itertools.cycle([0.01, -0.01, 0.02, 0, -0.02, 0.005, -0.015])

    def cost(rules):
        seconds = 1 - 0.5 * ("fuse_kernels" in rules) + 0.25 * ("wrong" in rules)
        return seconds + next(jitter), 2**20 * (10 - 4 * ("simplify_blocks" in rules))

    visits = time_by_rules(monkeypatch, cost)
    absent = {"preallocate_cache": {"optional": True}}
    flags = *profile_file("wrong", "fuse_kernels", absent), "--model", cli.model, "--steps", 2
    flags += "--dtype", "float32"
    found = cli("explain", *flags, "--device", device, "--json").json
    steps = {step["rule"]: step for step in found["steps"]}
    assert list(steps) == ["preallocate_cache", "simplify_blocks", "fuse_kernels", "wrong"]
    assert [len(rules) for rules in visits[:8]] == [0, 1, 2, 3, 3, 2, 1, 0]
    skipped, added, fused, wrong = steps.values()
    assert skipped["side"] is None
    assert "added for fuse_kernels" in added["note"]
    assert added["seconds_saved"]["within_noise"]
    assert added["bytes_saved"] == {"amount": 4 * 2**20, "within_noise": False}
    assert fused["seconds_saved"] == {"amount": pytest.approx(0.5, abs=0.04), "within_noise": False}
    assert wrong["seconds_saved"]["amount"] == pytest.approx(-0.25, abs=0.04)
    assert (fused["failures"], fused["error_added"] < 1e-4) == ([], True)
    assert wrong["failures"] and wrong["error_added"] > 1e-2
    assert wrong["note"].endswith("ff.net.2 has a hook (from the rule wrong)")
    assert Path(found["folder"], "explain.json").is_file()
    shown = cli("explain", *flags, "--device", device).out
    assert all(text in shown for text in ("time saved", "sign test", "wrong breaks the tolerance"))


def test_explain_warns_of_a_slower_path_once(cli, monkeypatch, plug_in, caplog):
    monkeypatch.setattr(bench, "VISIT_CALLS", 1)
    flags = "--model", cli.model, "--steps", 1, "--rounds", 6, "--device", "cpu"
    cli("explain", *profile_file("simplify_blocks", "wrong"), *flags)
    assert caplog.text.count("slower path") == 1


@needs_fp8
def test_a_visit_sees_narrow_weights_and_leaves_stock(cli, device, monkeypatch):
    monkeypatch.setattr(bench, "VISIT_CALLS", 1)
    if device == "cpu":  # The resident size depends on the rest of the process.
        monkeypatch.setattr(bench.PeakMemory, "read", lambda _: {})
    stock, narrow = load_profile("stock"), load_profile({"rules": ["quantize"]})
    caller = prepare(
        Request(model="demo", dtype="float32", device=device, steps=1, labels=("0",)), stock
    )
    tried = bench.Bench(KINDS["images"], caller)
    before = bench._weight_bytes(caller.pipe)
    with tried.applying(narrow):
        assert bench._weight_bytes(caller.pipe) < 0.8 * before
    memory = tried.visit(narrow).memory_bytes
    assert 0 < memory < (before if device == "cpu" else torch.inf)
    assert tried.compare(stock)[0].identical


def test_explain_on_random_text_says_so(cli, device, monkeypatch):
    shrink_random_llamas(monkeypatch)
    monkeypatch.setattr(bench, "VISIT_CALLS", 1)
    flags = "--model", "random:llama-2-7b", "--layers", 1, "--max-new-tokens", 2, "--rounds", 6
    rules = profile_file({"quantize": {"format": "int8"}})
    shown = cli("explain", *rules, *flags, "--device", device).out
    assert all(text in shown for text in ("(random weights)", "mean nothing", "KL added"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--rounds 5", "from 6"), ("--out ..", "not an empty folder"), ("--raw", "language model")],
)
def test_explain_refuses(cli, flags, message):
    assert message in cli("explain", "--model", cli.model, *flags.split(), status=2).err


def blamed(cli, device, *rules):
    cli.run(*profile_file(*rules), "--steps", 1, "--device", device, "--dtype", "float32")
    return cli("diff", "--blame", "--json", status=1).json["blame"]


def test_blame_names_the_rule_and_the_module(cli, device, plug_in):
    found = blamed(cli, device, "wrong", "concat_qkv")
    assert (found["rule"], found["passed"]) == ("wrong", ["concat_qkv"])
    departure = found["departure"]
    assert (departure["module"], departure["call"]) == (FEED_FORWARD, 1)
    assert departure["relative_error"] == pytest.approx(2, abs=0.01)
    assert "input still agrees" in departure["note"]
    assert f"depart: {FEED_FORWARD}" in cli("diff", "--blame", status=1).out


def test_blame_follows_a_rule_that_ends_the_fused_forward(cli, device, plug_in, caplog):
    departure = blamed(cli, device, "fuse_kernels", "hoist_conditioning", "wrong")["departure"]
    assert departure["module"] == FEED_FORWARD
    assert "in stock" in departure["note"]
    caplog.clear()
    cli("diff", "--blame", status=1)
    assert caplog.text.count("slower path") == 1


def test_a_side_branch_is_not_the_last_to_agree():
    def trace(hidden):
        stream, side = (recorders.Sample(shape, torch.ones(2)) for shape in ((4, 8), (8,)))
        last = recorders.Sample((4, 8), torch.full((2,), hidden))
        calls = {"embed": (None, stream, 0), "side": (side, side, 1), "out": (last, last, 2)}
        return recorders.Trace(
            {(n, 1): recorders.Call(*c) for n, c in calls.items()}, Counter(list(calls))
        )

    found = blame._first_to_depart(trace(1.0), trace(2.0), 0.1)
    assert (found.module, "after call 1 of embed" in found.note) == ("out", True)


def test_blame_sees_a_fault_that_only_the_fused_forward_has(cli, device, monkeypatch):
    """With hooks, the stock pass would run, and no module would depart."""
    break_the_rewrite(monkeypatch)
    found = blamed(cli, device, "hoist_conditioning")
    assert found["rule"] == "hoist_conditioning"
    assert found["departure"]["module"].startswith("transformer.")
    assert "the cause lies before it" in found["departure"]["note"]


@pytest.mark.parametrize(
    ("path", "network"), [(FEED_FORWARD, "transformer"), ("vae.decoder.conv_in", "vae.decoder")]
)
def test_blame_admits_that_graphs_hide_modules(cli, plug_in, path, network):
    device = "cuda" if torch.cuda.is_available() else "cpu"  # The fake for graphs is slow.
    found = blamed(cli, device, "cuda_graph", {"wrong_last": {"how": "weight", "path": path}})
    assert (found["rule"], found["departure"]["module"]) == ("wrong_last", network)
    assert "nothing deeper" in found["departure"]["note"]


def test_blame_clears_a_sound_profile(cli, plug_in):
    cli.run(*profile_file("wrong"), "--out", "bad")
    cli.run("--profile", "dit_fast", "--out", "good")
    assert cli("diff", "good", "--blame", "--json").json["blame"] is None
    assert "No rule can be blamed" in cli("diff", "bad", "good", "--blame", status=1).out


def test_blame_on_text(cli, device, plug_in, caplog):
    path = "model.model.layers.1.mlp.down_proj"
    rules = profile_file("preallocate_cache", {"wrong": {"path": path, "how": "weight"}})
    flags = "--prompt", "Once", "--max-new-tokens", 4, "--device", device, "--dtype", "float32"
    cli("run", "--model", save_llama(Path("llama")), *rules, *flags)
    found = cli("diff", "--blame", "--json", status=1).json["blame"]
    assert (found["rule"], found["departure"]["module"]) == ("wrong", path)
    assert "model.compile()" not in caplog.text
