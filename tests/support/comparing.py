"""A rule that does damage, and calls for `optpipe.compare`."""

import itertools
from dataclasses import dataclass

import torch

import optpipe
from optpipe.rules import Fidelity, Phase, Rule, Site, option


@dataclass(frozen=True, kw_only=True)
class Scale(Rule):
    """Scales a layer's last row of outputs, from one of its calls on. It claims to be exact."""

    name = "scale"
    phase = Phase.QUANTIZE
    fidelity = Fidelity.EXACT

    path: str = option("model", "")
    by: str = option("1", "")
    from_call: int = option(0, "")
    for_good: bool = option(False, "")

    def match(self, target):
        yield Site(self.path, dict(target.modules())[self.path])

    def rewrite(self, site, target):
        calls = itertools.count()

        def scale(module, args, output):
            output[-1] *= float(self.by) if next(calls) >= self.from_call else 1

        hook = site.subject.register_forward_hook(scale)
        if not self.for_good:
            target.journal.on_undo(hook.remove)


def scaling_in_place(weights, by):
    """A `rewrite` for `Scale` that changes these weights, and adds no hook."""

    def rewrite(self, site, target):
        before = weights.clone()
        weights.mul_(by)
        target.journal.on_undo(lambda: weights.copy_(before))

    return rewrite


def scaling(by, **options):
    return {"rules": [{"scale": {"by": str(by), **options}}]}


def compare(pipe, profile, call):
    return optpipe.compare(pipe, profile, call, rounds=1)


def embed(net):
    return net(torch.randn(64, 8))


def draw(pipe, **arguments):
    return pipe([1, 2], num_inference_steps=3, **arguments)


def measures(result):
    return {error.measure: error.value for error in result.errors}
