"""Every transformer class of diffusers gets the generic tier and equals stock, or says why not."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import optpipe
from tests.support import zoo
from tests.support.calls import assert_agrees
from tests.support.zoo import NOT_GENERIC, SLOW

GENERIC = {
    "rules": [
        {"concat_qkv": {"optional": True}},
        {"compile_blocks": {"cpu": True, "optional": True}},
    ]
}
QUICK = ("SanaTransformer2DModel",)


def outputs(model, name, size):
    with torch.no_grad():
        leaves = tree_leaves(model(**zoo.inputs(name, size)))
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def marked(name):
    marks = () if name in QUICK else pytest.mark.slow if name in SLOW else pytest.mark.sweep
    return pytest.param(name, marks=marks)


@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize("name", map(marked, zoo.ZOO))
def test_blocks_are_found_and_traced_once_for_every_size(name):
    model = zoo.build(name)
    expected = [outputs(model, name, size) for size in range(3)]
    applied = optpipe.optimize(model, GENERIC)
    builds = []
    for size in range(3):
        for ours, theirs in zip(outputs(model, name, size), expected[size], strict=True):
            assert_agrees(ours, theirs)
        builds.append(applied.stats.cache_misses)
    reasons = "; ".join(applied.stats.reasons)
    if name in NOT_GENERIC:
        assert NOT_GENERIC[name] in reasons + applied.report["compile_blocks"].note
    else:
        assert not reasons
        assert 0 < builds[0] <= builds[-1] <= 2 * builds[0]
        assert builds[1] == builds[2]
