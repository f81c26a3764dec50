"""The norm's tables of modulation, float32 or absent vectors, and norm of the branch."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from optpipe.kernels import FUSED, PLAIN
from optpipe.kernels.adaptive_norm import gated_adaptive_norm_fp8
from tests.conftest import needs_fp8
from tests.support.calls import distance
from tests.support.kernels import BOUNDS, DTYPES, launch, normed, quick, random

EPS = 0.01
TABLES = "gate", "shift", "scale"
VECTORS = "weight", "bias", "branch_bias", "branch_weight"
ALL = {*TABLES, *VECTORS}
any_options = given(
    dtype=st.sampled_from(DTYPES),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(4, 200)),
    table_rows=st.none() | st.integers(1, 5),
    absent=st.sets(st.sampled_from(sorted(ALL))),
    in_float32=st.booleans(),
    rms=st.booleans(),
)


class Case:
    """Arguments, and their results in float64."""

    def __init__(self, device, dtype, shape, table_rows, absent, in_float32, rms):
        torch.manual_seed(sum(shape))
        (batch, tokens, width), wide = shape, torch.float32 if in_float32 else dtype
        self.x, self.branch = random(device, dtype, 2, *shape) + 0.5
        self.rows = table_rows and torch.randint(table_rows, (batch, tokens)).to(device)
        tables = random(device, wide, table_rows or batch, 3, width).unbind(1)  # With gaps.
        vectors = *random(device, wide, 2, width), *random(device, dtype, 2, width)
        pairs = zip((*TABLES, *VECTORS), (*tables, *vectors), strict=True)
        self.given = {name: None if name in absent else value for name, value in pairs}
        self.rms = rms

    def pick(self, *names):
        return [self.given[name] for name in names]

    def exact(self, name, default):
        if (value := self.given[name]) is None:
            return default
        if name in TABLES:
            value = value[:, None] if self.rows is None else value[self.rows]
        return value.double()

    def residual(self):
        branch = self.branch.double() + self.exact("branch_bias", 0)
        if self.given["branch_weight"] is not None:
            branch = normed(branch, eps=EPS, rms=True) * self.exact("branch_weight", 1)
        return self.x.double() + self.exact("gate", 1) * branch

    def norm(self, x):
        x = normed(x, eps=EPS, rms=self.rms) * self.exact("weight", 1) + self.exact("bias", 0)
        return x * (1 + self.exact("scale", 0)) + self.exact("shift", 0)

    def norm_arguments(self):
        return *self.pick("shift", "scale", "weight", "bias"), EPS, self.rms, self.rows

    def gated_arguments(self):
        last = self.pick("branch_bias", "branch_weight")
        return self.x, self.branch, self.given["gate"], *self.norm_arguments(), *last

    def check(self, call, ops, bound):
        out = call(ops.adaptive_norm, self.x, *self.norm_arguments())
        residual, of_residual = call(ops.gated_adaptive_norm, *self.gated_arguments())
        gate, bias, weight = self.pick("gate", "branch_bias", "branch_weight")
        added = call(ops.gated_add, self.x, self.branch, gate, bias, self.rows, weight, EPS)
        for actual, expected in (
            (out, self.norm(self.x)),
            (residual, self.residual()),
            (of_residual, self.norm(residual)),
            (added, self.residual()),
        ):
            assert actual.dtype == self.x.dtype
            assert distance(actual, expected) < bound


@settings(quick, max_examples=24)
@any_options
@example(
    dtype=torch.float16, shape=(2, 3, 17), table_rows=4, absent=set(), in_float32=True, rms=True
)
@example(
    dtype=torch.float16, shape=(2, 3, 17), table_rows=1, absent=ALL, in_float32=False, rms=False
)
def test_the_kernels(triton_device, sentinels, dtype, shape, table_rows, absent, in_float32, rms):
    case = Case(triton_device, dtype, shape, table_rows, absent, in_float32, rms)
    case.check(launch, FUSED, BOUNDS[dtype])


@settings(quick, max_examples=60)
@any_options
def test_their_references(device, dtype, shape, table_rows, absent, in_float32, rms):
    """They round after each operation, as stock does."""
    case = Case(device, dtype, shape, table_rows, absent, in_float32, rms)
    case.check(lambda reference, *args: reference(*args), PLAIN, 3 * BOUNDS[dtype])


@needs_fp8
@quick
@any_options
def test_the_result_in_fp8(triton_device, dtype, shape, table_rows, absent, in_float32, rms):
    case = Case(triton_device, dtype, shape, table_rows, absent, in_float32, rms)
    residual, values, scales = launch(gated_adaptive_norm_fp8, *case.gated_arguments())
    assert distance(residual, case.residual()) < BOUNDS[dtype]
    assert distance(values.double() * scales[..., None], case.norm(residual)) < 2**-4
