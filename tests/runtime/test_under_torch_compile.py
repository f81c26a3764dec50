"""A denoiser that the user has compiled whole, before optimizing it."""

import pytest
import torch

import optpipe
from optpipe.errors import InputError
from tests.support.calls import assert_agrees, generate
from tests.support.models import tiny_pipeline
from tests.support.text_to_image import paint, tiny_flux, tiny_pixart, tiny_sd3

WHOLE = {"backend": "eager", "fullgraph": True}


def wrap(pipe):
    pipe.transformer = torch.compile(pipe.transformer, **WHOLE)


def in_place(pipe):
    pipe.transformer.compile(**WHOLE)


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("build", "compile"), [(tiny_flux, wrap), (tiny_sd3, in_place), (tiny_pixart, in_place)]
)
def test_it_still_traces_as_one_graph(build, compile, device):
    pipe = build().to(device)
    expected = paint(pipe)
    compile(pipe)
    optpipe.optimize(pipe, "auto")
    for _ in range(3):
        assert_agrees(paint(pipe), expected)


def test_a_wrapped_denoiser_is_known_to_be_optimized(caplog):
    pipe = tiny_pipeline()
    wrap(pipe)
    applied = optpipe.optimize(pipe, "auto")
    assert "expect stock speed" not in caplog.text
    assert "under torch.compile" in applied.report["concat_qkv"].note


@pytest.mark.parametrize("compile", [wrap, in_place])
def test_compare_refuses_it(compile):
    compile(pipe := tiny_pipeline())
    with pytest.raises(InputError, match=r"transformer is under torch\.compile"):
        optpipe.compare(pipe, "auto", generate)
