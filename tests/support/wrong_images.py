"""A rule that claims to change only rounding, and makes one of a fast path's mistakes."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from optpipe.families.dit.sampler import DiTSampler
from optpipe.rules import Fidelity, Phase, Rule, Site, option
from optpipe.rules.registry import BUILT_IN


@dataclass(frozen=True, kw_only=True)
class Mistake(Rule):
    """Its weights stay wrong after an undo."""

    name = "mistake"
    phase = Phase.CAPTURE
    fidelity = Fidelity.ROUNDING

    how: str = option("", "The method below to call.")

    def match(self, target):
        yield Site("transformer", target.pipeline)

    def rewrite(self, site, target):
        getattr(self, self.how)(site.subject, target)

    def swapped(self, pipe, target):
        """The shift and the scale of one block's feed-forward."""
        layer = pipe.transformer.transformer_blocks[1].norm1.linear
        for tensor in (layer.weight.data, layer.bias.data):
            parts = tensor.chunk(6)
            tensor.copy_(torch.cat([parts[n] for n in (0, 1, 2, 4, 3, 5)]))

    def bias(self, pipe, target):
        pipe.transformer.transformer_blocks[1].ff.net[0].proj.bias.data.zero_()

    def vae_bias(self, pipe, target):
        pipe.vae.decoder.conv_out.bias.data.zero_()

    def last_step(self, pipe, target):
        """It returns its input."""
        scheduler, step = pipe.scheduler, pipe.scheduler.step

        def careless(output, timestep, sample):
            result = step(output, timestep, sample)
            if timestep == scheduler.timesteps[-1]:
                result.prev_sample = result["prev_sample"] = sample
            return result

        target.journal.set(scheduler, "step", careless)

    def _keep_first(self, target, position):
        sampler, first = target.sampler, []

        def stale(*inputs):
            first.append(inputs[position])
            kept = (first[0] if n == position else given for n, given in enumerate(inputs))
            return DiTSampler._sample_fastest(sampler, *kept)

        target.journal.set(sampler, "_sample_fastest", stale)

    def stale_noise(self, pipe, target):
        self._keep_first(target, 0)

    def stale_labels(self, pipe, target):
        self._keep_first(target, 1)

    def baked_guidance(self, pipe, target):
        self._keep_first(target, 3)


def mistaken(how, **keys):
    profile = {"extends": "auto", "rules": [{"mistake": {"how": how}}], **keys}
    Path("mistake.yaml").write_text(json.dumps(profile))
    return "--profile", "mistake.yaml"


@pytest.fixture(autouse=True, name="mistakes")
def mistakes_fixture(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "mistake", Mistake)
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of these tests' time.
