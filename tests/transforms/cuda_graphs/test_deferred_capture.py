"""A capture must earn its cost: a kind of call that comes once makes no graph."""

import pytest

import optpipe
from optpipe.errors import StrictError
from tests.support.calls import assert_agrees, generate
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.models import tiny_pipeline
from tests.support.text_to_image import paint, tiny_flux


@pytest.fixture
def capture_at_once():
    """These tests keep the default."""


@pytest.mark.parametrize(("build", "call"), [(tiny_pipeline, generate), (tiny_flux, paint)])
def test_the_second_call_of_a_kind_captures(device, build, call):
    pipe = build().to(device)
    expected = call(pipe)
    applied = optpipe.optimize(pipe, "auto", strict=True)
    for captures in (0, 2, 2):
        assert_agrees(call(pipe), expected)
        assert applied.stats.captures == captures
        assert ("comes again" in applied.report["cuda_graph"].note) == (captures == 0)


def test_sizes_that_come_once_capture_nothing_but_a_long_call_does(device):
    pipe = tiny_flux().to(device)
    applied = optpipe.optimize(pipe, "auto")
    for height in (8, 12, 16):
        paint(pipe, height=height)
    assert (applied.stats.captures, applied.stats.fallbacks) == (0, 0)
    paint(pipe, steps=34, height=20)
    assert applied.stats.captures == 1


def test_warmup_captures_at_once_and_strict_then_refuses_a_new_kind(device):
    pipe = tiny_pipeline().to(device)
    applied = optpipe.optimize(pipe, "auto", strict=True)
    applied.warmup([1], num_inference_steps=2)
    assert applied.stats.captures == 2
    with pytest.raises(StrictError, match="new CUDA graph"):
        pipe([1, 2], num_inference_steps=2)


def test_a_run_is_made_by_the_graph_that_would_serve(cli, device):
    assert cli.run("--device", device, "--json").json["stats"]["captures"] == 2
