"""A pickle of anything that was optimized is stock."""

import io
import pickle

import pytest
import torch

import optpipe
from tests.support import llamas, unets
from tests.support.calls import assert_agrees, generate
from tests.support.models import tiny_pipeline
from tests.support.text_to_image import paint, tiny_flux

INT8 = {"extends": "auto", "rules": [{"quantize": {"format": "int8"}}]}


class WithoutOptpipe(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("optpipe"), name
        return super().find_class(module, name)


def write(model):
    return model.generate(torch.tensor([[5, 6, 7]], device=model.device), max_new_tokens=3)


@pytest.mark.parametrize(
    ("build", "call", "profile"),
    [
        (tiny_pipeline, generate, "auto"),
        (tiny_pipeline, generate, INT8),
        (tiny_pipeline, generate, {"rules": ["cache_steps"]}),
        (tiny_flux, paint, INT8),
        (unets.tiny_sd, unets.paint, "auto"),
        (llamas.tiny, write, "auto"),
        (llamas.tiny, write, "llm_int8"),
    ],
)
def test_a_pickle_is_stock_and_opens_without_optpipe(device, build, call, profile):
    subject = build().to(device)
    stock, expected = type(subject), call(subject)
    optpipe.optimize(subject, profile)
    before = call(subject)
    twin = WithoutOptpipe(io.BytesIO(pickle.dumps(subject))).load()
    assert type(twin) is stock
    assert_agrees(call(twin).float(), expected.float())
    assert torch.equal(call(subject), before)
    optpipe.optimize(twin, profile)
    assert_agrees(call(twin).float(), before.float())


def test_torch_saves_a_whole_network(tmp_path):
    pipe = tiny_pipeline()
    expected = generate(pipe)
    with optpipe.optimize(pipe, INT8):
        torch.save(pipe.transformer, tmp_path / "model.pt")
    pipe.transformer = torch.load(tmp_path / "model.pt", weights_only=False)
    assert torch.equal(generate(pipe), expected)


def test_a_model_without_its_originals_says_why_it_cannot_be_pickled():
    pipe = tiny_pipeline()
    optpipe.optimize(pipe, INT8, keep_originals=False)
    with pytest.raises(optpipe.OptpipeError, match="keep_originals=False freed"):
        pickle.dumps(pipe)


def test_the_handle_says_why_it_cannot_be_pickled():
    with pytest.raises(optpipe.OptpipeError, match="Copy the pipeline"):
        pickle.dumps(optpipe.optimize(tiny_pipeline(), "auto"))
