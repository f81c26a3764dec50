"""Our graph passes, on exported programs that are run eagerly against the original function."""

import io
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim
from torch.nn import functional

from optpipe.transforms.compile.passes import OWN_PASSES, run_passes
from optpipe.transforms.compile.passes.fold_constants import MAX_ELEMENTS
from optpipe.transforms.compile.passes.remove_redundant_casts import _is_detour

quick = settings(derandomize=True, max_examples=12, deadline=None, database=None)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
CASTS, FOLDS, JOINS, *WITH_KERNELS = OWN_PASSES
ONCE_EACH = {name: int(name not in WITH_KERNELS) for name in OWN_PASSES}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def export(function, *inputs, rows=None):
    shapes = rows and [[{0: rows}, *[None] * (len(inputs) - 1)]]
    program = torch.export.export(Function(function), (list(inputs),), dynamic_shapes=shapes)
    return program.run_decompositions({})


def rewritten(function, *inputs, rows=None, exact=True):
    """The program after our passes, and their counts. It is valid and agrees with eager."""
    program = export(function, *inputs, rows=rows)
    changed = run_passes(program, ())
    program.validate()
    limits = {"rtol": 0, "atol": 0} if exact else {}
    result = program.module()(list(inputs))
    torch.testing.assert_close(result, function(*inputs), equal_nan=True, **limits)
    return program, changed


def count(program, name):
    return sum(f"aten.{name}." in str(node.target) for node in program.graph.nodes)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def hard_values(dtype):
    """Values at which each type rounds or overflows."""
    edges = torch.tensor([sign * (2**n + 1) for n in range(63) for sign in (1, -1)])
    if not dtype.is_floating_point:
        return torch.cat([edges, torch.arange(-300, 300)]).to(dtype)
    special = torch.tensor([0, 1e-7, 1e-30, 1 + 2**-11 + 2**-40, torch.inf], dtype=torch.float64)
    return torch.cat([edges.double(), special, noise(500).double() / 3]).to(dtype)


def test_no_detour_changes_a_value():
    detours = [path for path in itertools.product(DTYPES, repeat=3) if _is_detour(*path)]
    assert (torch.uint8, torch.bfloat16, torch.uint8) in detours
    for first, middle, last in detours:
        x = hard_values(first)
        assert torch.equal(x.to(middle).to(last), x.to(last)), (first, middle, last)


@pytest.mark.parametrize(
    ("first", "middle", "casts_left"),
    [
        (torch.float16, torch.float32, 0),
        (torch.float32, torch.float16, 2),
        (torch.float16, torch.bfloat16, 2),
        (torch.int32, torch.float32, 2),
    ],
)
def test_only_a_round_trip_through_a_wider_type_goes(first, middle, casts_left):
    program, changed = rewritten(lambda x: x.to(middle).to(first) * 1, hard_values(first))
    assert count(program, "_to_copy") == casts_left
    assert changed[CASTS] == (casts_left == 0)


@quick
@given(st.lists(st.sampled_from(FLOATS), min_size=3, max_size=6), st.sampled_from(DTYPES))
def test_chains_of_casts_keep_values_and_promotion(chain, other):
    def function(x, y):
        steps = list(itertools.accumulate(chain[1:], torch.Tensor.to, initial=x))
        return steps[-1] + y, steps[1] * torch.tensor(3, dtype=other), steps[-1]

    rewritten(function, hard_values(chain[0]), torch.ones(1, dtype=other))


def test_a_cast_that_changes_the_layout_stays():
    def function(x):
        dense = x.t().to(torch.float64, memory_format=torch.contiguous_format)
        return dense.float().view(-1) + 1

    rewritten(function, noise(3, 5))


def test_callers_never_get_the_memory_of_an_input_or_a_constant():
    def function(x):
        return x.double().type_as(x)[1:], (torch.arange(6) * 2).view(2, 3)

    x = noise(4)
    program, changed = rewritten(function, x)
    assert (changed[CASTS], changed[FOLDS]) == (1, 1)
    for output in program.module()([x]):
        output.zero_()
    torch.testing.assert_close(program.module()([x]), function(noise(4)))


def test_a_table_is_folded_and_survives_saving():
    def function(steps):
        frequencies = torch.exp(-9.2 * torch.arange(8) / 8)
        return steps[:, None] * frequencies[None] + torch.arange(steps.shape[0]).cos()[:, None]

    program, changed = rewritten(function, noise(3), rows=Dim("rows", max=9))
    assert (changed[FOLDS], count(program, "exp"), count(program, "cos")) == (1, 0, 1)
    torch.export.save(program, saved := io.BytesIO())
    assert torch.equal(torch.export.load(saved).module()([noise(7)]), function(noise(7)))


STEPS = [
    torch.sin,
    lambda t: t.t(),
    lambda t: t.half(),
    lambda t: t.cumsum(0),
    lambda t: t[:1].expand(4, 4),
    lambda t: t.sort(descending=True).values,
    lambda t: torch.cat(t.chunk(2)[::-1]),
]


@quick
@given(st.lists(st.sampled_from(STEPS), max_size=4))
def test_folded_chains_agree(steps):
    def function(x):
        table = torch.arange(16).view(4, 4) / 3
        for step in steps:
            table = step(table)
        return x * table, table

    program, changed = rewritten(function, noise(4, 4))
    assert changed[FOLDS] == 1
    assert count(program, "arange") == 0


def test_random_large_and_failing_operations_are_not_folded():
    def function(x):
        random = torch.rand(4) * 2 + functional.dropout(torch.ones(4)) + torch.empty(4).sin()
        large = torch.arange(MAX_ELEMENTS + 1).sin().sum()
        return x + random + large + torch.arange(4) // 0

    program = export(function, noise(4))
    state = torch.get_rng_state()
    assert run_passes(program, ())[FOLDS] == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_a_models_own_tensors_are_not_folded():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return x * self.weight.exp() * self.plain.exp() * torch.arange(4).exp()

    model = Scaled(4, 4)
    model.plain = noise(4)
    program = torch.export.export(model, (noise(4),)).run_decompositions({})
    assert (run_passes(program, ())[FOLDS], count(program, "exp")) == (1, 2)
    program.validate()
    assert torch.equal(program.module()(noise(4)), model(noise(4)))


def attend(x, *weights):
    heads = [functional.linear(x, w).view(-1, 16, 2, 8).transpose(1, 2) for w in weights]
    return functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(-1, 16)


@pytest.mark.parametrize(
    ("batch", "declared", "matmuls"),
    [(64, None, 1), (63, None, 3), (64, Dim("b", min=64, max=99), 1), (64, Dim("b", max=99), 3)],
)
def test_matmuls_are_joined_only_if_always_tall(batch, declared, matmuls):
    weights = [noise(16, 4, seed=seed) for seed in range(3)]
    program, changed = rewritten(attend, noise(batch, 16, 4), *weights, rows=declared, exact=False)
    assert (count(program, "linear"), changed[JOINS]) == (matmuls, matmuls == 1)
    if declared:
        inputs = [noise(99, 16, 4), *(weight * 2 for weight in weights)]
        torch.testing.assert_close(program.module()(inputs), attend(*inputs))


MATMULS = [
    (1, lambda x, matrix, bias: x @ matrix),
    (0, lambda x, matrix, bias: functional.linear(x, matrix)),
    (0, functional.linear),
]


@quick
@given(st.lists(st.sampled_from([8, 16, 24]), min_size=2, max_size=3), st.sampled_from(MATMULS))
def test_joined_matmuls_agree_and_their_strides_are_recorded(widths, kind):
    width_axis, matmul = kind

    def function(x, *weights):
        pairs = zip(weights[::2], weights[1::2], strict=True)
        return [matmul(x, *pair).view(32, 32, -1).relu() for pair in pairs]

    weights = []
    for seed, width in enumerate(widths):
        matrix = noise(width, 4, seed=seed).movedim(0, width_axis).contiguous()
        weights += [matrix, noise(width) + seed]
    inputs = [noise(1024, 4), *weights]
    program, changed = rewritten(function, *inputs, exact=False)
    assert changed[JOINS] == 1
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    interpreter.run(*inputs)
    for node, value in interpreter.env.items():
        if isinstance(value, torch.Tensor):
            assert node.meta["val"].stride() == value.stride(), node


@pytest.mark.parametrize(
    ("use", "width"),
    [
        (lambda y: y, 8),
        (lambda y: y.view(-1) + 1, 8),
        (lambda y: y.as_strided((4, 4), (4, 1)) + 1, 8),
        (torch.relu, 7),
        (torch.relu, 256),
    ],
    ids=["returned", "flattened", "strided", "unaligned", "wide"],
)
def test_matmuls_stay_apart_where_slices_would_not_do(use, width):
    inputs = noise(1024, 4), noise(4, width), noise(4, width, seed=1)
    program, changed = rewritten(lambda x, a, b: (use(x @ a), use(x @ b)), *inputs)
    assert (changed[JOINS], count(program, "cat")) == (0, 0)


@pytest.mark.parametrize(
    ("name", "operation"), [(CASTS, "_to_copy"), (FOLDS, "exp"), (JOINS, "mm")]
)
def test_deleting_a_pass_changes_the_graph(name, operation):
    def function(x, a, b):
        return x.mm(a) * x.mm(b).exp2().double().float() + torch.arange(8).exp()

    inputs = noise(1024, 4), noise(4, 8), noise(4, 8)
    with_all, without = export(function, *inputs), export(function, *inputs)
    assert run_passes(with_all, ()) == ONCE_EACH
    assert run_passes(without, [name]) == {k: n for k, n in ONCE_EACH.items() if k != name}
    assert count(without, operation) > count(with_all, operation)
