"""Matmuls that leave split-K partials or fp8 rows for the next kernel, against float64."""

import pytest
import torch
from diffusers import DiTTransformer2DModel
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import optpipe
from optpipe.kernels import FUSED
from optpipe.kernels.matmul import split_k
from optpipe.kernels.quant import fp8_rows, scaled_matmul
from optpipe.kernels.quant.fp8_rows import Fp8Rows
from tests.conftest import needs_fp8
from tests.support.calls import distance
from tests.support.kernels import BOUNDS, DTYPES, launch, modulated, quick, random

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy.


@pytest.fixture(autouse=True)
def a_gpu_with_room(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(split_k, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(split_k, "MIN_DEPTH", 128)


def summed(result, width):
    total = result.sums.double().unflatten(-1, (-1, width)).sum(-2)
    return total if result.bias is None else total + result.bias.double()


@pytest.mark.parametrize("rows", [(1, 1), (2, 33), (2, 256)])
def test_halves_add_up_to_the_layer(device, rows):
    x, weight, bias = (random(device, torch.float16, *s) for s in [(*rows, 256), (72, 256), [72]])
    expected = functional.linear(x.double(), weight.double(), bias.double())
    for candidate in split_k._autotuner(x, weight, bias).candidates.values():
        assert distance(summed(candidate(weight, x, bias), 72), expected) < BOUNDS[torch.float16]


def test_only_a_matmul_that_leaves_room_on_the_gpu_is_split():
    down = torch.empty(1152, 4608, device="meta")
    assert split_k.can_split(512, down, 2) and split_k.can_split(512, down, 3)
    assert not split_k.can_split(1024, down, 2)
    assert not split_k.can_split(512, down.t().contiguous(), 2)


@pytest.mark.parametrize("parts", [1, 2, 3])
def test_the_norm_adds_up_partials_and_their_bias(triton_device, parts):
    for dtype in DTYPES:
        x, branch = (random(triton_device, dtype, 2, 3, n * 40) for n in (1, parts))
        gate, shift, scale, (bias, _) = random(triton_device, dtype, 4, 2, 40)
        arguments = x, branch, gate, shift, scale, None, None, 1e-6, False, None, bias
        total = x.double() + gate.double()[:, None] * summed(split_k.Partials(branch, bias), 40)
        kernel = FUSED.gated_adaptive_norm
        residual, out = launch(kernel, *arguments)
        assert distance(residual, total) < BOUNDS[dtype]
        assert distance(out, modulated(residual, shift, scale)) < BOUNDS[dtype]
        assert distance(kernel.reference(*arguments)[0], total) < 3 * BOUNDS[dtype]


def quantized_layer(x, weight, bias):
    """The arguments of an fp8 matmul, and its exact result."""
    rows, layer = (fp8_rows.quantize(tensor, by_length=True) for tensor in (x, weight))
    unquantized = (fp8_rows.dequantize(*pair).double() for pair in (rows, layer))
    exact = functional.linear(*unquantized, None if bias is None else bias.double())
    return (layer[0], Fp8Rows(*rows, x.dtype), layer[1], bias), exact


def check_gelu(arguments, exact):
    candidates = scaled_matmul.autotuner(True, *arguments).candidates
    assert len(candidates) == 3
    for name, candidate in candidates.items():
        result = candidate(*arguments)
        actual = fp8_rows.dequantize(result.values, result.scales)
        # Rounding to three bits of mantissa costs 2.7% on average.
        assert distance(actual, functional.gelu(exact, approximate="tanh")) < 0.04, name


@needs_fp8
@quick
@given(st.sampled_from([1, 31, 130]), st.sampled_from([48, 144, 160]), st.booleans())
def test_every_fp8_matmul(triton_device, rows, width, biased):
    x, weight = (random(triton_device, torch.float16, *s) for s in [(2, rows, 384), (width, 384)])
    bias = random(triton_device, torch.float16, width) if biased else None
    arguments, exact = quantized_layer(x, weight / 20, bias)
    candidates = scaled_matmul.autotuner(False, *arguments).candidates
    assert len(candidates) == 4
    for name, candidate in candidates.items():
        assert distance(summed(candidate(*arguments), width), exact) < 5e-3, name
    check_gelu(arguments, exact)


@needs_fp8
def test_the_bound_on_gelu_holds_where_it_is_tightest(triton_device):
    weight = random(triton_device, torch.float16, 32, 128)
    weight[5] *= 30
    bias = random(triton_device, torch.float16, 32)
    bias[7] = 900
    for x in (weight[5:6], weight[5:6] * 1e-4, weight[:1] * 0):  # Parallel, then only the bias.
        arguments, exact = quantized_layer(x[None] / 8, weight, bias)
        check_gelu(arguments, exact)


@pytest.mark.parametrize(
    ("profile", "limit"), [("dit_fast", 3e-3), pytest.param("dit_turbo", 0.06, marks=needs_fp8)]
)
def test_dit_on_partial_sums(triton_device, monkeypatch, profile, limit):
    model = DiTTransformer2DModel(
        num_attention_heads=3, attention_head_dim=128, num_layers=2, sample_size=4
    )
    model = model.to(triton_device, torch.float16).eval()
    inputs = (
        random(triton_device, torch.float16, 2, 4, 4, 4),
        *torch.ones(2, 2).to(triton_device).long(),
    )
    monkeypatch.setattr(
        "optpipe.kernels.autotune.Autotuner._decide",
        lambda self, *_: [*self.candidates.values()][-1],
    )
    counts, counted = set(), optpipe.kernels.adaptive_norm._count_partials
    monkeypatch.setattr(
        optpipe.kernels.adaptive_norm,
        "_count_partials",
        lambda *args: counts.add(n := counted(*args)) or n,
    )
    with torch.no_grad():
        expected = model(*inputs).sample
        rules = ["fuse_kernels", *["quantize"] * (profile == "dit_turbo")]
        optpipe.optimize(model, {"rules": rules}, strict=True)
        assert distance(model(*inputs).sample, expected) < limit
    assert counts == {1, 2 if profile == "dit_fast" else 3}
