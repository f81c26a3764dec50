"""The passes that put our kernels into a graph, against the function as it was written."""

from itertools import permutations

import pytest
import torch
import transformers
from torch.export import Dim
from torch.nn import functional
from transformers.activations import NewGELUActivation

import optpipe
from optpipe.transforms.compile.passes import run_passes
from tests.support import fake_graphs
from tests.support.calls import distance
from tests.transforms.compile.test_passes import export


@pytest.fixture
def halves(triton_device):
    torch.manual_seed(0)
    return lambda *shapes: [torch.randn(shape).to(triton_device, torch.float16) for shape in shapes]


def fused(function, *inputs, rows=None, deleted=()):
    """The operators left after our passes, by name. The program agrees with float64."""
    program = export(function, *inputs, rows=rows)
    changed = run_passes(program, deleted, replayed=True)
    program.validate()
    for given in [inputs] + [(inputs[0].repeat_interleave(2, 0), *inputs[1:])] * bool(rows):
        actual, eager = program.module()(list(given)), function(*given)
        exact = function(*(tensor.double() for tensor in given))
        for ours, theirs, truth in zip(*map(as_tuple, (actual, eager, exact)), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert ours.is_contiguous() == theirs.is_contiguous()
            assert distance(ours, truth) < 1e-3
    names = [getattr(node.target, "_opname", "") for node in program.graph.nodes]
    assert changed["fuse_epilogue"] == names.count("matmul_epilogue")
    assert changed["fuse_add_norm"] == names.count("add_norm") + names.count("norm_of_sum")
    views = ("", "view", "t", "reshape", "sym_size", "squeeze", "unsqueeze", "alias")
    return [name for name in names if name not in views and not name.startswith("_assert")]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_sums_a_permutation_and_relu_become_one_operator(halves, order):
    def graph(a, b, full, by_row, by_column, row, column):
        total = a @ b + full + by_row + by_column + row + column
        return total.reshape(2, 5, 3, 16).permute(order).reshape(6, 5, 16).relu()

    inputs = halves((2, 5, 16), (2, 16, 48), (2, 5, 48), (2, 5, 1), (2, 1, 48), (5, 1), (1, 48))
    assert fused(graph, *inputs) == ["matmul_epilogue"]


def conv1d(x, w, b):
    return torch.addmm(b, x.view(-1, 16), w.t()).view(*x.shape[:2], 32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: functional.gelu(functional.linear(x, w, b)),
        lambda x, w, b: functional.gelu(functional.linear(x, w), approximate="tanh"),
        lambda x, w, b: b * functional.silu(x @ w.t()),
        lambda x, w, b: NewGELUActivation()(conv1d(x, w, b)).view(-1, 32),
        lambda x, w, b: conv1d(x, w, b).view(-1, 6, 4, 8).transpose(1, 2).contiguous(),
        lambda x, w, b: (x.view(-1, 16) @ w.t()).view(-1, 6, 4, 8).permute(2, 0, 3, 1).flatten(),
        lambda x, w, b: functional.linear(x, w, b).mT.relu().contiguous(),
    ],
)
def test_a_layer_is_fused_for_any_batch(halves, function):
    inputs = halves((2, 6, 16), (32, 16), [32])
    assert fused(function, *inputs, rows=Dim("batch", max=64)) == ["matmul_epilogue"]


@pytest.mark.parametrize(("width", "operator"), [(1027, "matmul_epilogue"), (1032, "linear")])
def test_a_wide_layer_gets_the_kernel_if_its_rows_are_not_aligned(halves, width, operator):
    x, w, b = halves((2, 6, 16), (width, 16), [width])
    assert fused(functional.linear, x, w, rows=Dim("batch", max=64)) == [operator]
    assert fused(functional.linear, x, w, b) == [operator]


def test_a_gate_and_a_residual_are_fused(halves):
    def block(x, w, b, gate, h):
        return h + gate * functional.dropout(functional.linear(x, w, b), training=False)

    inputs = halves((2, 6, 16), (32, 16), [32], (2, 1, 32), (2, 6, 32))
    assert fused(block, *inputs) == ["matmul_epilogue"]


def test_swiglu_is_fused_into_one_of_its_matmuls(halves):
    def swiglu(x, gate, up):
        return functional.silu(x @ gate) * (x @ up)

    inputs = halves((6, 16), (16, 32), (16, 32))  # So small that a GPU would join the matmuls.
    left = fused(swiglu, *inputs, deleted=["join_sibling_products"])
    assert left == ["matmul", "matmul_epilogue"]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, w, b: functional.linear(x, w.t(), b), id="only a bias"),
        pytest.param(lambda x, w, b: (x @ w + b).abs(), id="fused by Inductor"),
        pytest.param(lambda x, w, b: (x @ w).mT, id="only a view"),
        pytest.param(lambda x, w, b: (y := x @ w, y.relu()), id="used twice"),
        pytest.param(lambda x, w, b: (y := x @ w) * y, id="squared"),
        pytest.param(lambda x, w, b: x @ w + b.float(), id="promoted"),
        pytest.param(lambda x, w, b: torch.add(x @ w, b, alpha=2), id="scaled"),
        pytest.param(lambda x, w, b: x @ w + b.expand(3, 1, 1, 32), id="grown"),
        pytest.param(lambda x, w, b: (x @ w).view(2, 32, 6) + b[:, None], id="scrambled"),
        pytest.param(lambda x, w, b: (x.float() @ w.float()).relu(), id="float32"),
    ],
)
def test_what_the_epilogue_would_not_speed_up_or_compute_is_left(halves, function):
    assert "matmul_epilogue" not in fused(function, *halves((2, 6, 16), (16, 32), [32]))


def test_a_matmul_of_one_number_may_become_a_scalar(halves):
    inputs = halves((1, 16), (16, 1), [1])
    assert fused(lambda x, w, b: (x @ w + b).view(()), *inputs) == ["matmul_epilogue"]


def test_a_matmul_of_no_terms_is_left(halves):
    inputs = halves((2, 6, 0), (0, 16), [16])
    assert fused(lambda x, w, b: (x @ w + b).view(-1, 16), *inputs) == ["matmul", "add"]


def test_a_near_miss_of_gelu_is_left(halves):
    def almost(x, w):
        y = x @ w
        return 0.5 * y * (1.0 + torch.tanh(0.8 * (y + 0.044715 * torch.pow(y, 3.0))))

    assert "matmul_epilogue" not in fused(almost, *halves((6, 16), (16, 32)))


@pytest.mark.parametrize("shape", [(2, 6, 16), (6, 16)])
@pytest.mark.parametrize("keeps_sum", [True, False])
@pytest.mark.parametrize(
    "norm",
    [
        lambda h, v: functional.layer_norm(h, [16], v, v, 0.5),
        lambda h, v: functional.layer_norm(h, [16]),
        lambda h, v: functional.rms_norm(h, [16], v),
    ],
)
def test_a_residual_and_its_norm_become_one_operator(halves, shape, keeps_sum, norm):
    def block(x, w, v):
        h = x + x @ w
        return (norm(h, v), h)[: 1 + keeps_sum]

    inputs = halves(shape, (16, 16), [16])
    assert fused(block, *inputs, rows=Dim("batch", max=64)) == [
        "matmul",
        "add_norm" if keeps_sum else "norm_of_sum",
    ]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, w: functional.layer_norm(x @ w + w[0], [16]), id="broadcast"),
        pytest.param(lambda x, w: functional.layer_norm(x @ w + x, [6, 16]), id="two axes"),
        pytest.param(lambda x, w: functional.layer_norm(x.sin() + x, [16]), id="no matmul"),
        pytest.param(lambda x, w: functional.layer_norm(x @ w + x, [16]) * 2, id="more follows"),
    ],
)
def test_other_norms_are_left_to_inductor(halves, function):
    assert "layer_norm" in fused(function, *halves((2, 6, 16), (16, 16)))


def test_small_results_need_a_cuda_graph_and_all_need_triton(halves, monkeypatch):
    def places(rows, replayed):
        program = export(lambda x, w: (x @ w).relu(), *halves((rows, 1), (1, 2**12)))
        return run_passes(program, replayed=replayed)["fuse_epilogue"]

    assert (places(8, False), places(8, True), places(2**11, False)) == (0, 1, 1)
    monkeypatch.setenv("INFERENCE_OPTIMIZE_TRITON", "0")
    assert places(2**11, True) == 0


@pytest.mark.sweep
def test_gpt2_is_compiled_with_both_kernels_inside(triton_device, monkeypatch):
    fake_graphs.see_libraries(monkeypatch)
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, initializer_range=0.2)
    model = transformers.GPT2Model(config).to(triton_device, torch.float16).eval()
    calls = [torch.randint(99, shape).to(triton_device) for shape in [(3, 4), (1, 16), (2, 65)]]
    with torch.no_grad():
        expected = [model(tokens, use_cache=False)[0] for tokens in calls]
        applied = optpipe.optimize(model, "static", strict=True)
        compiles = set()
        for tokens, stock in zip(calls, expected, strict=True):
            assert distance(model(tokens, use_cache=False)[0], stock) < 3e-3
            compiles.add(applied.stats.compiles)
    assert len(compiles) == 1
    assert "fuse_add_norm 2, fuse_epilogue 1" in str(applied.report)


def test_an_epilogue_without_operands_runs_in_a_compiled_graph(triton_device, halves, monkeypatch):
    fake_graphs.see_libraries(monkeypatch)
    layers = torch.nn.Linear(16, 32, bias=False), torch.nn.ReLU()
    model, [x] = torch.nn.Sequential(*layers).to(triton_device, torch.float16), halves((6, 16))
    with torch.no_grad():
        expected = model(x)
        applied = optpipe.optimize(model, "static", strict=True)
        assert distance(model(x), expected) < 1e-3
    assert "fuse_epilogue 1" in str(applied.report)
