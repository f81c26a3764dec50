"""Static graphs of models that take a mapping, as a SentenceTransformer does."""

import functools
from collections import UserDict

import pytest
import torch
from torch import nn
from transformers import BatchEncoding

import optpipe
from optpipe.transforms.compile.architecture import Architecture
from tests.support.static_models import PROFILE, tokens

pytestmark = pytest.mark.usefixtures("traced_only")


class Encoder(nn.Module):
    def __init__(self, finish=lambda features: features):
        super().__init__()
        self.embed, self.finish = nn.Embedding(7, 4), finish
        self.requires_grad_(False).eval()

    def forward(self, features):
        del features["modality"]
        features["embedding"] = self.embed(features["ids"]).mean(1) * getattr(features, "gain", 1)
        return self.finish(features)


class Scaled(UserDict):
    gain = 1


def scaled(items):
    features = Scaled(items)
    features.gain = 3
    return features


def encoded(items):
    return BatchEncoding(items, encoding=[object()], n_sequences=1)


def features(kind, *shape):
    return kind({"ids": tokens(*shape), "modality": "text"})


@pytest.mark.parametrize("kind", [dict, encoded, scaled])
def test_the_callers_own_mapping_is_filled_and_returned(kind):
    model = Encoder()
    for counter in "compiles", "cache_hits":
        with optpipe.optimize(model, PROFILE, strict=True) as applied:
            for shape in (2, 3), (4, 9), (1, 5):
                given = features(kind, *shape)
                ids = given["ids"]
                assert (model(given) is given) and given["ids"] is ids
                expected = Encoder.forward(model, features(kind, *shape))
                torch.testing.assert_close(dict(given), dict(expected))
            assert getattr(applied.stats, counter) == 1


@pytest.mark.parametrize(
    "finish",
    [
        lambda features: features["embedding"],
        lambda features: (features, 1),
        lambda features: features.update(rows=len(features.encodings)) or features,
    ],
)
def test_what_a_graph_could_not_do_to_a_mapping_is_left_to_stock(finish):
    model, given, expected = Encoder(finish), features(encoded), features(encoded)
    model(expected)
    applied = optpipe.optimize(model, PROFILE)
    model(given)
    torch.testing.assert_close(dict(given), dict(expected))
    assert applied.stats.fallbacks == 1


def test_a_mapping_that_is_given_twice_is_still_one():
    class Twice(Encoder):
        def forward(self, first, second):
            super().forward(first)
            first["seen"] = "embedding" in second
            return first

    model, given = Twice(), features(dict)
    optpipe.optimize(model, PROFILE)
    assert model(given, given)["seen"]


def test_a_model_that_is_too_deep_to_describe_is_walked_again_only_once_it_changes(monkeypatch):
    model, walks, walk = Encoder(), [], Architecture.__init__
    monkeypatch.setattr(Architecture, "__init__", lambda *given: walks.append(1) or walk(*given))
    model.nested = functools.reduce(lambda inner, _: (inner,), range(200), ())
    applied = optpipe.optimize(model, PROFILE)
    model(features(dict)), model(features(dict))
    assert (len(walks), applied.stats.fallbacks) == (1, 2)
    del model.nested
    model(features(dict))
    assert (applied.stats.compiles, applied.stats.fallbacks) == (1, 2)


@pytest.mark.slow
def test_a_sentence_transformer_has_one_graph():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    batches = ["A fox sleeps under a fern.", "The train has gone."], ["Rain."], ["a b c"] * 5
    expected = [model.encode(batch) for batch in batches]
    applied = optpipe.optimize(model, "static", strict=True)
    actual = [model.encode(batch) for batch in batches]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert applied.stats.compiles == 1
