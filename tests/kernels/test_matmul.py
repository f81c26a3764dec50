"""Every way to compute a matmul with its epilogue, against PyTorch in float64."""

import subprocess
import sys
from itertools import permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from optpipe.kernels import autotune
from optpipe.kernels.matmul import fused_matmul
from optpipe.kernels.matmul.epilogue import Epilogue
from optpipe.kernels.matmul.fused_matmul import matmul_epilogue
from tests.support.calls import distance
from tests.support.kernels import BOUNDS, quick, random

DTYPES = [torch.float16, torch.bfloat16] if torch.cuda.is_available() else [torch.float16]
ACTIVATIONS = {
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def check_every_candidate(expected, a, b, *epilogue):
    assert matmul_epilogue.supports(a, b, *epilogue)
    candidates = fused_matmul.autotuner(a, b, *epilogue).candidates
    for name, run in candidates.items():
        actual = run(b, a, epilogue[0])
        assert actual.shape == expected.shape and actual.is_contiguous(), name
        assert distance(actual, expected) < BOUNDS[a.dtype], name
    return list(candidates)


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_each_order_of_the_axes(triton_device, order):
    torch.manual_seed(0)
    shapes = (3, 24, 16), (3, 16, 48), (3, 24, 48), (3, 24, 1), (3, 1, 48), (24, 1), (1, 48)
    a, b, *terms = (random(triton_device, torch.float16, *shape) for shape in shapes)
    total = a.double() @ b.double() + sum(term.double() for term in terms)
    expected = total.reshape(3, 24, 3, 16).permute(order).relu()
    candidates = check_every_candidate(
        expected, a, b, terms, "add add add add add relu", 16, list(order)
    )
    assert any("triton" in candidate for candidate in candidates) == (order[-1] in (1, 3))


@settings(quick, max_examples=16)
@given(
    batch=st.sampled_from([(), (1,), (2,), (17,)]),
    rows=st.sampled_from([1, 31, 33, 130]),
    depth=st.sampled_from([5, 64, 72]),
    columns=st.sampled_from([1, 17, 136]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    dtype=st.sampled_from(DTYPES),
    transposed=st.booleans(),
)
def test_a_gated_layer_of_odd_sizes(
    triton_device, batch, rows, depth, columns, activation, dtype, transposed
):
    torch.manual_seed(0)
    x = random(triton_device, dtype, *batch, rows, 2 * depth)[..., :depth]
    weight = random(triton_device, dtype, columns, depth)
    if rows == columns == 1:  # cuBLAS rounds the product, and a lone value averages nothing out.
        x.round_()
        weight.round_()
    bias = random(triton_device, dtype, columns)
    gate = random(triton_device, dtype, *batch, 1, 3 * columns)[..., columns : 2 * columns]
    residual = random(triton_device, dtype, *batch, rows, columns)
    layer = functional.linear(x.double(), weight.double(), bias.double())
    expected = ACTIVATIONS[activation](layer) * gate.double() + residual.double()
    order = list(range(x.ndim))
    if transposed:
        order, expected = order[::-1], expected.permute(order[::-1])
    steps = f"add {activation} mul add"
    check_every_candidate(expected, x, weight.t(), [bias, gate, residual], steps, 0, order)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_layer_with_its_activation(triton_device, activation):
    torch.manual_seed(0)
    x, weight, bias = (
        random(triton_device, torch.float16, *s) for s in [(3, 50, 128), (128, 64), [64]]
    )
    expected = ACTIVATIONS[activation](x.double() @ weight.double() + bias.double())
    check_every_candidate(expected, x, weight, [bias], f"add {activation}", 0, [0, 1, 2])


def test_relu_keeps_nan(triton_device):
    a, b = torch.ones(2, 16, 16, dtype=torch.float16, device=triton_device)
    a[3, 0] = torch.nan
    for run in fused_matmul.autotuner(a, b, [], "relu", 0, [0, 1]).candidates.values():
        assert run(b, a, []).isnan().sum(1).tolist() == [0, 0, 0, 16] + [0] * 12


def test_nothing_is_stored_outside_the_result(triton_device, monkeypatch):
    a, b = (random(triton_device, torch.float16, *shape) for shape in [(3, 33, 16), (16, 51)])
    arena = torch.empty(3, 3 * 33 * 51, dtype=torch.float16, device=triton_device)
    new_empty = torch.Tensor.new_empty

    def in_the_arena(tensor, shape, **options):
        return new_empty(tensor, shape, **options) if options else arena[1].view(shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", in_the_arena)
    for order in ([0, 2, 1, 3], [3, 2, 0, 1], [1, 3, 2, 0], [0, 1, 3, 2]):
        for run in fused_matmul.autotuner(a, b, [], "", 17, order).candidates.values():
            arena.fill_(torch.inf)
            run(b, a, [])
            assert arena[0::2].isinf().all() and arena[1].isfinite().all()


def test_offsets_past_32_bits_are_left_to_pytorch():
    a, b = (torch.empty(s, dtype=torch.float16, device="meta") for s in [(2**16, 8), (8, 2**15)])
    assert matmul_epilogue.supports(a[:100], b, [], "relu", 0, [0, 1])
    assert not matmul_epilogue.supports(a, b, [], "relu", 0, [0, 1])


@pytest.mark.sweep
def test_stores_are_vectors_in_every_layout_and_run_along_unaligned_rows():
    command = [sys.executable, "-m", "tests.support.compile_matmul"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines.pop() == "[1, 32]"  # Down the columns, GPT-2's head is several times slower.
    assert len(lines) == 24 + 12 + 2
    assert all(line.endswith(" st.global.v4.b32") for line in lines), lines


@pytest.fixture
def winner(monkeypatch):
    """Autotunes candidates that take the given times."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(autotune, "_cold_copies", lambda weights: [weights])
    monkeypatch.setattr(autotune, "time_on_device", lambda run: run())

    def decide(rows=512, **seconds):
        candidates = {name: lambda _, time=time: time for name, time in seconds.items()}
        return autotune.Autotuner("a site", rows, candidates).recall_or_measure(None)

    return decide


def test_ours_is_chosen_only_where_it_wins(winner):
    assert winner(library=10, small=12, large=8) == "large"
    assert winner(library=10, close=9.9) == "library"


def test_a_choice_is_remembered_for_its_gpu_and_shape(winner, monkeypatch):
    assert winner(library=10, ours=8) == "ours"
    assert winner(library=1, ours=8) == winner(500, library=1, ours=8) == "ours"
    assert winner(1024, library=1, ours=8) == "library"
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another GPU")
    assert winner(library=1, ours=8) == "library"


def test_a_damaged_or_unwritable_record_only_costs_a_measurement(winner, monkeypatch):
    winner(library=10, ours=8)
    (record,) = (autotune.settings.cache_dir() / "kernels").iterdir()
    record.write_bytes(b"\xff\xfe")
    assert winner(library=1, ours=8) == "library"
    monkeypatch.setenv("OPTPIPE_CACHE_DIR", str(record))
    assert winner(library=10, ours=8) == "ours"


@pytest.mark.parametrize("sizes", [[(2, 5), (1, 5), (2, 1), (1, 1)], [(3,), (1,)]])
def test_a_residual_of_one_row_needs_no_new_program(sizes):
    def constants(*shape):
        operands, order = [torch.empty(32), torch.empty(shape)], range(len(shape))
        arguments = Epilogue(shape, operands, "add add", 0, order, may_stack=True).arguments
        return tuple(value for name, value in arguments.items() if name.isupper())

    assert len({constants(*rows, 32) for rows in sizes}) == 1


def test_weights_that_overflow_the_cache(triton_device, monkeypatch):
    monkeypatch.setattr(fused_matmul, "CACHED_ELEMENTS", 0)
    torch.manual_seed(0)
    a, b = (random(triton_device, torch.float16, *s) for s in [(2, 130, 16), (2, 16, 257)])
    check_every_candidate(a.double() @ b.double(), a, b, [a], "", 0, [0, 1, 2])
