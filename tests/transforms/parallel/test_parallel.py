"""The parallel rule: on two real processes, and what it refuses before any process is joined."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import optpipe
from optpipe.errors import InputError, ProfileError
from optpipe.runtime import ranks
from optpipe.transforms.parallel import collectives
from tests.support import llamas
from tests.support.calls import assert_agrees
from tests.support.models import tiny_pipeline
from tests.support.text_to_image import paint, tiny_flux


def on_two_ranks(folder, **environment):
    """Every check passes on both. Rank 1 is then killed."""
    launch = subprocess.run(
        [sys.executable, "-m", "tests.support.two_ranks", folder],
        cwd=Path(__file__).parents[3],
        env=os.environ | environment | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert launch.returncode == 0, launch.stderr
    results = json.loads(launch.stdout.splitlines()[-1])
    for rank in ("rank0", "rank1"):
        assert rank in results, launch.stderr
        assert set(results[rank].values()) == {"passed"}, "\n".join(results[rank].values())
        assert list(results[rank]) == results["checks"]
    return results, launch.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the ranks are forked")
def test_two_ranks_give_the_results_of_one_and_notice_a_killed_rank(tmp_path):
    results, log = on_two_ranks(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert results["exits"] == [0, -signal.SIGKILL], log
    assert len(results["errors"]) == 2
    for message, cause in results["errors"]:
        assert "Rank 0 lost contact with another rank" in message
        assert "Timed out" not in cause


@pytest.mark.gpu
def test_two_ranks_over_nccl(tmp_path):
    results, log = on_two_ranks(tmp_path)
    # PyTorch's watchdog may end the survivor before its next exchange does.
    assert results["exits"] in ([0, -signal.SIGKILL], [-signal.SIGABRT, -signal.SIGKILL]), log
    assert "remote process exited" in log + str(results.get("errors"))
    assert "collective operation timeout" not in log


def test_a_loss_under_nccl_is_explained(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    with pytest.raises(optpipe.OptpipeError, match="Rank 1 lost contact"), collectives.together():
        raise RuntimeError("NCCL Error 6: remote process exited or there was a network error")


@pytest.fixture
def one_of(monkeypatch):
    def pretend(count):
        monkeypatch.setenv("WORLD_SIZE", str(count))
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setattr(ranks, "join", lambda *_: pytest.fail("a group was joined"))

    return pretend


def test_one_process_runs_the_other_rules_and_says_how_to_start_more(tmp_path):
    llamas.tiny().save_pretrained(tmp_path)
    model, pipe = optpipe.load(tmp_path, profile="parallel", device="cpu"), tiny_flux()
    text, image = llamas.generate(model), paint(pipe)
    for subject in (model, pipe):
        report = optpipe.optimize(subject, "parallel", strict=True).report
        assert (report["parallel"].status, report["fuse_kernels"].status) == ("skipped", "applied")
        assert "torchrun" in report["parallel"].note
    llamas.assert_same_text(llamas.generate(model), text)
    assert_agrees(paint(pipe), image)


def hooked_flux():
    pipe = tiny_flux()
    pipe.transformer.x_embedder.register_forward_hook(lambda *_: None)
    return pipe


@pytest.mark.parametrize(
    ("build", "count", "message"),
    [
        (llamas.tiny, 2, r"was loaded whole. Load it with optpipe.load\(source, profile"),
        (llamas.tiny, 4, "4 attention heads and 2 key-value heads among 4 ranks. Start 2 proc"),
        (lambda: llamas.tiny("GPT2"), 2, "GPT2LMHeadModel: transformers has no tensor-parallel"),
        (tiny_flux, 3, "2 attention heads among 3 ranks. Start 2 processes"),
        (hooked_flux, 2, "as transformer.x_embedder has a hook"),
        (tiny_pipeline, 2, "splits Flux and causal language models, and found .*DiTTransformer"),
    ],
)
def test_what_cannot_be_split_is_refused_unless_the_rule_is_optional(one_of, build, count, message):
    one_of(count)
    with pytest.raises(ProfileError, match=message):
        optpipe.optimize(build(), "parallel")
    entry = optpipe.optimize(build(), {"rules": [{"parallel": {"optional": True}}]}).report[0]
    assert entry.status == "skipped"
    assert entry.note


def test_loading_refuses_before_it_reads_weights(one_of):
    one_of(3)
    with pytest.raises(ProfileError, match="among 3 ranks. Start 2 or 4 or 8 processes"):
        optpipe.load("random:llama-2-70b", profile="parallel", device="cpu")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE='two' is not a whole number"),
        ({"WORLD_SIZE": "0"}, "1 or more"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK must be from 0 to 1"),
        ({"WORLD_SIZE": "2", "RANK": ""}, "RANK must be from 0 to 1"),
    ],
)
def test_a_broken_environment_is_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        ranks.rank()


def test_each_rank_takes_its_own_gpu(one_of, monkeypatch):
    one_of(4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert ranks.local_device() == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match="--nproc-per-node 2"):
        ranks.local_device()
