"""Every cell of the table in docs/models.md."""

from functools import cache
from itertools import product

import pytest
import torch

import optpipe
from optpipe.rules import Fidelity
from optpipe.rules.registry import BUILT_IN
from tests import matrix
from tests.conftest import needs_fp8
from tests.support import fake_graphs
from tests.support.calls import FP8_BOUND, distance

MARKS = {"`compile`": [pytest.mark.slow], "`quantize`, fp8 (lossy)": [needs_fp8]}
COPY_FROM_HOST = ("Z-Image", "Qwen-Image", "CogView4")
"""So only their compiled blocks can be captured."""
MODELS = matrix.FAMILIES | matrix.UNFUSED
CELLS = [*product(matrix.ROWS, matrix.FAMILIES), *product(matrix.UNFUSED_ROWS, matrix.UNFUSED)]


@cache
def stock_result(family, device):
    build, call = MODELS[family]
    return call(build().to(device))


@pytest.mark.parametrize(
    ("row", "family"), [pytest.param(*c, marks=MARKS.get(c[0], [])) for c in CELLS]
)
def test_cell(request, device, monkeypatch, row, family):
    if row == "`cuda_graph`" and family in matrix.TEXT and device == "cpu":  # It needs our kernel.
        request.getfixturevalue("triton_device")
        fake_graphs.see_kernels(monkeypatch)
    (build, call), (names, families) = MODELS[family], matrix.ROWS[row]
    rules = {name: {"optional": True} for name in names}
    rules[names[-1]] |= {"format": "int8"} if "int8" in row else {}
    if option := matrix.NEEDED_OPTION.get((row, family)):
        rules[names[-1]][option] = True
    pipe, expected = build().to(device), stock_result(family, device)
    with optpipe.optimize(pipe, {"rules": [{n: o} for n, o in rules.items()]}) as applied:
        sites = [site for site in applied.report[names[-1]].sites if not site.startswith("vae")]
        assert bool(sites) == (family in {*families, *matrix.UNFUSED})
        if not sites:
            return
        error = distance(call(pipe), expected)
    if row == "`compile`" and family in matrix.TEXT:  # Its forward pass is compiled, not generate.
        assert applied.stats.compiles
    elif row == "`cuda_graph`" and family in COPY_FROM_HOST and device == "cuda":
        assert list(applied.stats.reasons) == [
            "transformer copies values between the host and the GPU"
        ]
    else:
        assert not applied.stats.fallbacks
    is_lossy = BUILT_IN[names[-1]].fidelity is Fidelity.LOSSY
    assert 1e-5 < error < 2 * FP8_BOUND if is_lossy else error < 2e-4
    assert torch.equal(call(pipe), expected)
