"""One real build of `Net`, and all that may happen around it."""

import copy
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import optpipe
from optpipe.errors import StrictError
from optpipe.transforms.compile import key
from optpipe.transforms.compile.store import Store
from tests.support import fake_graphs, static_models
from tests.support.cli_harness import Cli
from tests.support.static_models import (
    PROFILE,
    Net,
    assert_as_stock,
    build_by_copying,
    refuse_builds,
    tokens,
)

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTPIPE_CACHE_DIR", str(folder))
        applied = optpipe.optimize(net := Net(), PROFILE, strict=True)
        assert_as_stock(net, tokens(1, 1))
    assert (applied.stats.compiles, applied.stats.cache_misses) == (1, 1)
    assert applied.report["cache_static_model"].note == "model: miss, no earlier entry"
    assert "fold_constants" in applied.report["compile"].note
    return folder


@pytest.fixture
def entry(built, monkeypatch):
    """The entry, in this test's own cache. Nothing more is built."""
    shutil.copytree(built / "static", Store().root)
    refuse_builds(monkeypatch)
    return Store().entries()[0].folder


def test_a_fine_tune_in_a_new_process_neither_traces_nor_compiles(entry):
    script = """
import sys, torch, optpipe
from tests.support.static_models import *
torch.export.export = None
applied = optpipe.optimize(net := Net(seed=1), PROFILE, strict=True)
assert_as_stock(net, tokens(5, 9))
assert (applied.stats.compiles, applied.stats.cache_hits) == (0, 1)
assert "torch._inductor.compile_fx" not in sys.modules
"""
    environment = os.environ | {"CXX": "no-such-compiler"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)


def test_declared_shapes_share_one_graph_and_others_warn_once(entry, caplog):
    applied = optpipe.optimize(net := Net(), PROFILE)
    for shape in [(1, 1), (3, 16), (1, 5), (8, 1), (1, 1)]:
        assert_as_stock(net, tokens(*shape))
    assert_as_stock(net, tokens(4, 6).T)
    assert (applied.stats.cache_hits, applied.stats.fallbacks, caplog.messages) == (1, 0, [])
    for batch in (9, 20):
        assert_as_stock(net, tokens(batch))
    assert applied.stats.fallbacks == 2
    (warning,) = caplog.messages
    assert "outside the profile's shapes (batch)" in warning


def test_weights_are_read_at_each_call(entry):
    applied = optpipe.optimize(net := Net(), PROFILE, strict=True)
    assert_as_stock(net, tokens())
    net.load_state_dict(Net(1).state_dict())
    assert_as_stock(net, tokens())
    net.mean.data += 1
    net.plain, net.listed[0], net.scale.data = torch.randn(4), torch.randn(1), torch.tensor(3.0)
    assert_as_stock(net, tokens())
    with torch.inference_mode():
        assert_as_stock(net, tokens())
    assert applied.stats.cache_hits == 1


def _untie(net, _):
    net.head.weight = torch.nn.Parameter(torch.randn(7, 4))


CHANGES = {
    "a setting": ("architecture", lambda net, _: setattr(net, "slope", 0.5)),
    "a config": ("architecture", lambda net, _: setattr(net.config, "shift", 2.0)),
    "untied weights": ("architecture", _untie),
    "a loose tensor": ("architecture", lambda net, _: setattr(net.plain, "data", torch.ones(1))),
    "a global": ("code", lambda _, patch: patch.setattr(static_models, "GAIN", 3.0)),
    "a patched layer": (
        "code",
        lambda _, patch: patch.setattr(torch.nn.Linear, "forward", lambda self, x: x),
    ),
    "dtype": ("dtype", lambda net, _: net.double()),
    "triton": ("torch settings", lambda _, patch: patch.setenv("INFERENCE_OPTIMIZE_TRITON", "0")),
}


@pytest.mark.parametrize("rules", [[], ["cuda_graph"]], ids=str)
@pytest.mark.parametrize(("part", "change"), CHANGES.values(), ids=CHANGES)
def test_a_live_change_is_a_miss_that_names_its_part(
    entry, monkeypatch, caplog, part, change, rules
):
    fake_graphs.install(monkeypatch)
    fake_graphs.see_libraries(monkeypatch)
    profile = PROFILE | {"rules": PROFILE["rules"] + rules}
    with monkeypatch.context() as patch:  # A graph that is replayed has an entry of its own.
        build_by_copying(patch, entry.parent.parent)
        optpipe.optimize(Net(), profile).warmup(tokens())
    applied = optpipe.optimize(net := Net(), profile)
    assert_as_stock(net, tokens())
    change(net, monkeypatch)
    with caplog.at_level(logging.INFO, "optpipe"):
        assert_as_stock(net, tokens())
    assert f"miss, {part}" in caplog.text
    assert (applied.stats.cache_hits, applied.stats.fallbacks) == (1, 1)


@pytest.mark.parametrize("part", ["shapes", "rules", "deleted passes", "versions", "arguments"])
def test_the_rest_of_the_key(entry, monkeypatch, caplog, part):
    profile = copy.deepcopy(PROFILE)
    if part == "shapes":
        profile["shapes"]["batch"] = [1, 9]
    elif part == "rules":
        profile["rules"].append({"concat_qkv": {"optional": True}})
    elif part == "deleted passes":
        profile["rules"].append({"delete_passes": ["fold_constants"]})
    elif part == "versions":
        monkeypatch.setattr(torch, "__version__", "99")
        monkeypatch.setattr(key, "versions_part", key.versions_part.__wrapped__)
    optpipe.optimize(net := Net(), profile)
    with caplog.at_level(logging.INFO, "optpipe"):
        assert_as_stock(net, tokens(), *[2] * (part == "arguments"))
    assert f"miss, {part} changed" in caplog.text


@pytest.mark.parametrize("file", ["model.pt2", "details.json", "manifest.json"])
def test_a_damaged_entry_is_rebuilt(built, entry, monkeypatch, caplog, file):
    os.truncate(entry / file, 40)
    build_by_copying(monkeypatch, built)
    applied = optpipe.optimize(net := Net(), PROFILE, strict=True)
    assert_as_stock(net, tokens())
    assert "damaged" in caplog.text
    assert applied.stats.compiles == 1
    assert (len(Store().entries()), Store().damaged()) == (1, [])


def test_a_cache_that_cannot_be_written_only_warns(built, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPTPIPE_CACHE_DIR", str(tmp_path / "file"))
    build_by_copying(monkeypatch, built)
    optpipe.optimize(net := Net(), PROFILE, strict=True)
    assert_as_stock(net, tokens())
    assert "could not cache" in caplog.text


def test_processes_may_race(tmp_path):
    (tmp_path / "model.pt2").write_bytes(bytes(100_000))
    script = """
import pathlib, sys
from optpipe.transforms.compile.store import Store
for n in range(100):
    Store().add({"model": str(n)}, pathlib.Path(sys.argv[1]))
    assert Store().find({"model": str(n)})
"""
    racers = [subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT) for _ in "ab"]
    assert [racer.wait() for racer in racers] == [0, 0]
    assert (len(list(Store().root.iterdir())), Store().damaged()) == (100, [])


def test_the_least_recently_used_entry_goes(tmp_path):
    (tmp_path / "model.pt2").write_bytes(bytes(10_000))
    store = Store(max_gb=25e-6)
    for age, name in enumerate("ab"):
        store.add({"model": name}, tmp_path)
        os.utime(store.find({"model": name}), (age, age))
    store.find({"model": "a"})
    store.add({"model": "c"}, tmp_path)
    assert {entry.key["model"] for entry in store.entries()} == {"a", "c"}


def test_the_cache_commands(entry, capsys):
    cli, bystander = Cli(capsys, None), entry.parent / "notes.txt"
    bystander.touch()
    shutil.copytree(entry, entry.with_name("0" * 32))
    listing = cli("cache", "list").out
    assert all(text in listing for text in ("Net", "batch 1..8", "(damaged)", "2 entries"))
    assert "Removed 1 entry" in cli("cache", "prune").out
    assert entry.exists()
    assert "0 or more" in cli("cache", "prune", "--max-gb", "-1", status=2).err
    assert "Removed 1 entry" in cli("cache", "clear").out
    assert list(entry.parent.iterdir()) == [bystander]


def test_the_cache_commands_import_no_torch():
    script = """
import sys, optpipe.cli
optpipe.cli.app(["cache", "list"], standalone_mode=False)
optpipe.inference(cache_static_model=True)(lambda x: x)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_hooks_gradients_and_autocast_get_the_stock_pass(entry):
    applied = optpipe.optimize(net := Net(), PROFILE)
    assert net(tokens()).logits.requires_grad
    with torch.autocast("cpu"):
        assert_as_stock(net, tokens())
    with net.head.register_forward_hook(lambda *args: -args[-1]):
        assert_as_stock(net, tokens())
    assert_as_stock(net, tokens())
    for reason, word in zip(applied.stats.reasons, ("gradients", "autocast", "hook"), strict=True):
        assert word in reason
    assert (applied.stats.fallbacks, applied.stats.cache_hits) == (3, 1)


def test_a_cuda_graph_records_the_compiled_code_of_a_custom_model(entry, monkeypatch):
    fake_graphs.install(monkeypatch)
    fake_graphs.see_libraries(monkeypatch)
    net = Net()
    net.inner = type(
        "Custom", (torch.nn.Module,), {}
    )()  # Uncompiled, a custom module rules out capture.
    build_by_copying(monkeypatch, entry.parent.parent)
    applied = optpipe.optimize(net, PROFILE | {"rules": ["compile", "cuda_graph"]}, strict=True)
    with torch.no_grad():
        first = net(tokens()).logits
    kept = first.clone()
    net.load_state_dict(Net(1).state_dict())
    assert_as_stock(net, tokens().flip(1))
    assert torch.equal(first, kept)
    assert applied.stats.captures == 1
    net.plain.data = torch.randn(4)
    assert_as_stock(net, tokens())
    assert_as_stock(net, tokens(1))
    assert (applied.stats.captures, applied.stats.compiles) == (3, 1)


def test_strict_forbids_a_build_after_warmup(entry):
    optpipe.optimize(net := Net(), PROFILE, strict=True).warmup(tokens())
    assert_as_stock(net, tokens(7, 2))
    with pytest.raises(StrictError, match="new compilation"):
        assert_as_stock(net, tokens(), power=2)


def test_builds_are_bounded(entry):
    applied = optpipe.optimize(net := Net(), {"rules": [{"compile": {"max_builds": 2}}]})
    for power in range(5):
        assert_as_stock(net, tokens(), power)
    assert list(applied.stats.reasons.values()) == [2, 3]


def test_threads_get_their_own_results(entry):
    optpipe.optimize(net := Net(), PROFILE, strict=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_as_stock(net, tokens(n % 8 + 1)), range(64)))


def test_a_bad_token_raises_rather_than_ends_the_process(entry):
    optpipe.optimize(net := Net(), PROFILE)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.no_grad(), pytest.raises(IndexError):
            net(tokens() + 7)
    finally:
        torch.set_num_threads(threads)
    assert_as_stock(net, tokens())


def test_more_tensors_of_one_type_are_no_change_of_dtype(tmp_path):
    store, stored = Store(), {"model": "m", "dtype": "float32 (1)", "arguments": "x"}
    store.add(stored, tmp_path)
    assert (
        store.why_missing(stored | {"dtype": "float32 (2)", "arguments": "x, y"})
        == "arguments changed"
    )
    assert store.why_missing(stored | {"dtype": "float32 (2)"}) == "dtype changed"


def test_a_file_is_refused_as_the_folder_for_graphs_before_any_build():
    with pytest.raises(optpipe.OptpipeError, match="is a file"):
        optpipe.optimize(torch.nn.Linear(2, 2), {"rules": [{"compile": {"dump_graph": __file__}}]})
