"""A small model with every kind of weight, and ways to test around the slow compiler."""

import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

from optpipe.transforms.compile import NotStatic, compiler

PROFILE = {"rules": ["cache_static_model"], "shapes": {"batch": [1, 8], "sequence": [1, 16]}}
GAIN = 2.0


@dataclass
class Scores:
    logits: torch.Tensor
    extras: dict


class Net(nn.Module):
    """Its tensors are small enough for a compiler to inline."""

    def __init__(self, seed=0, width=4):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.rand(()))
        self.register_buffer("mean", torch.randn(width), persistent=False)
        self.plain, self.listed = torch.randn(width), [torch.randn(1)]
        self.slope, self.config = 0.1, SimpleNamespace(shift=1.0)
        self.eval()

    def forward(self, tokens, power=1):
        h = (self.embed(tokens) - self.mean) * self.scale + self.plain * self.listed[0]
        h = nn.functional.leaky_relu(h, self.slope) * GAIN + self.config.shift
        return Scores(self.head(h) ** power, {"pooled": (h.mean(1), None), "name": "net"})


def tokens(batch=2, sequence=3):
    return torch.randint(7, (batch, sequence), generator=torch.Generator().manual_seed(batch))


def assert_as_stock(net, *args, **kwargs):
    with torch.no_grad():
        actual, expected = net(*args, **kwargs), type(net).forward(net, *args, **kwargs)
    assert type(actual) is Scores
    assert (actual.extras["name"], actual.extras["pooled"][1]) == ("net", None)
    torch.testing.assert_close(actual.logits, expected.logits)
    torch.testing.assert_close(actual.extras["pooled"][0], expected.extras["pooled"][0])


def refuse_builds(monkeypatch):
    def build(*_):
        raise NotStatic("would be built")

    monkeypatch.setattr(compiler, "build", build)


def build_by_copying(monkeypatch, cache):
    """Every build gives the files of the one entry in `cache`."""
    (entry,) = (cache / "static").iterdir()

    def build(*args):
        ignore = shutil.ignore_patterns("manifest.json")
        shutil.copytree(entry, args[-1], ignore=ignore, dirs_exist_ok=True)
        return {}

    monkeypatch.setattr(compiler, "build", build)
