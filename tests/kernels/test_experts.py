"""The expert kernels, held to PyTorch in float64."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from optpipe.kernels.experts import gemv, grouped
from optpipe.kernels.experts.expert_matmul import expert_matmul
from optpipe.kernels.experts.routing import top_experts
from optpipe.transforms.quantize.int4 import Int4Linear
from optpipe.transforms.quantize.int8 import Int8Linear
from tests.support.kernels import BOUNDS, DTYPES, launch, quick, random

KINDS = {"floats": None, "int8": Int8Linear, "int4": Int4Linear}


def stack(device, dtype, format, experts, outputs, inputs):
    """The kernel's weight and scales, and the values that they stand for."""
    weight = random(device, dtype, experts, outputs, inputs) * inputs**-0.5
    if (kind := KINDS[format]) is None:
        return weight, None, weight.double()
    parts = kind.encode(weight.flatten(0, 1))
    return *(x.unflatten(0, (experts, -1)) for x in parts), kind.decode(*parts).view_as(weight)


def exact(x, values, chosen, shares, swiglu):
    rows = x[:, None].expand(-1, chosen.shape[1], -1) if shares is None else x
    out = torch.einsum("tki,tkoi->tko", rows.double(), values.double()[chosen])
    if swiglu:
        gate, up = out.chunk(2, -1)
        return functional.silu(gate) * up
    return out if shares is None else (out * shares.double()[..., None]).sum(1)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() / expected.norm() < 2 * BOUNDS[actual.dtype]


def check(run, device, dtype, format, tokens, experts, top_k, width, depth):
    chosen = torch.rand(tokens, experts).topk(top_k).indices.to(device)
    weight, scales, values = stack(device, dtype, format, experts, 2 * width, depth)
    x, inner = random(device, dtype, tokens, depth), random(device, dtype, tokens, top_k, depth)
    shares = torch.rand(tokens, top_k, device=device)
    for rows, *rest in (x, None, True), (x, None, False), (inner, shares, False):
        actual = run(rows, weight, scales, chosen, *rest)
        assert_close(actual, exact(rows, values, chosen, *rest))


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "top_k", "depth"), [(1, 3, 1088), (9, 2, 192)])
def test_both_programs_and_the_reference(triton_device, format, dtype, tokens, top_k, depth):
    for run in partial(launch, expert_matmul), expert_matmul.reference:
        check(run, triton_device, dtype, format, tokens, 4, top_k, 3, depth)


@quick
@given(
    tokens=st.integers(1, 3),
    top_k=st.integers(1, 5),
    width=st.integers(1, 5),
    depth=st.integers(1, 99),
)
def test_gemvs_of_any_size(triton_device, tokens, top_k, width, depth):
    run, format = partial(gemv.by_choice, gemv.Tiling(8, 1)), ("floats", "int8")[depth % 2]
    check(run, triton_device, torch.float16, format, tokens, 5, top_k, width, depth)


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("tiling", grouped.TILINGS, ids=str)
def test_each_tiling_with_several_tiles_each_way(triton_device, format, tiling):
    run, depth = partial(grouped.by_expert, tiling), 192 if format == "int4" else 136
    sizes = tiling.rows + 1, 2, 2, tiling.columns // 2 + 1, depth
    check(run, triton_device, DTYPES[-1], format, *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("tokens", [1, 2, 16, 100, 300])
@pytest.mark.parametrize(("width", "depth"), [(96, 2048), (96, 768)])
def test_real_depths_on_a_gpu(format, tokens, width, depth):
    run = partial(launch, expert_matmul)
    check(run, "cuda", torch.bfloat16, format, tokens, 32, 8, width, depth)


@quick
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(any))
def test_grouping_takes_any_routing(triton_device, monkeypatch, counts):
    monkeypatch.setattr(grouped, "_CHOICES_AT_ONCE", 32)
    chosen = torch.repeat_interleave(torch.tensor(counts))
    chosen = chosen[torch.randperm(len(chosen)), None].to(triton_device)
    weight, _, values = stack(triton_device, torch.float16, "floats", len(counts), 8, 16)
    x = random(triton_device, torch.float16, len(chosen), 16)
    actual = grouped.by_expert(grouped.TILINGS[0], x, weight, None, chosen, None, False)
    assert_close(actual, exact(x, values, chosen, None, False))


@pytest.mark.parametrize("tokens", [1, 5])
def test_no_other_expert_is_read_even_for_a_number_out_of_range(triton_device, tokens):
    weight, _, values = stack(triton_device, torch.float32, "floats", 5, 6, 16)
    weight[1] = weight[4:] = torch.nan
    chosen = torch.tensor([[2, 0, 4]] * tokens, device=triton_device)
    x, shares = (random(triton_device, torch.float32, tokens, 3, *size) for size in ((16,), ()))
    actual = launch(expert_matmul, x, weight[:4], None, chosen, shares, False)
    assert_close(actual, exact(x, values, chosen.clamp_max(3), shares, False))


def test_transposed_weights_and_strided_rows(triton_device):
    weight = random(triton_device, torch.float16, 3, 24, 10).mT
    x = random(triton_device, torch.float16, 2, 48)[:, ::2]
    chosen = torch.tensor([[2, 0, 1], [1, 2, 0]], device=triton_device, dtype=torch.int32)[:, :2]
    actual = launch(expert_matmul, x, weight, None, chosen, None, False)
    assert_close(actual, exact(x, weight, chosen, None, False))


@quick
@given(experts=st.integers(1, 130), top_k=st.integers(1, 8), normalize=st.booleans())
def test_routing(triton_device, experts, top_k, normalize):
    logits, top_k = 3 * random(triton_device, torch.float32, 2, experts), min(top_k, experts)
    shares, chosen = launch(top_experts, logits, top_k, normalize, torch.float32)
    top, expected = logits.double().softmax(-1).topk(top_k)
    assert chosen.tolist() == expected.tolist()
    assert_close(shares, top / top.sum(-1, keepdim=True) if normalize else top)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routing_takes_the_first_of_equals_and_names_real_experts_for_nan(triton_device):
    rows = [[-1, 2, -1, 2, -3], [-torch.inf] * 5, [torch.nan] * 5, [-torch.nan] * 5]
    logits = torch.tensor(rows, device=triton_device).half()
    shares, chosen = launch(top_experts, logits, 3, True, torch.float16)
    assert chosen.tolist() == [[1, 3, 0], *[[0, 1, 2]] * 3]
    assert shares[1:].isnan().all()


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("90 bfloat16 1 16 4096", marks=pytest.mark.sweep),
        pytest.param("90 float16 1 16 1024 4096", marks=pytest.mark.slow),
        pytest.param("80 bfloat16 1 16 1024 4096", marks=pytest.mark.slow),
        pytest.param("80 float32 1 16", marks=pytest.mark.slow),
    ],
)
def test_the_programs_compile_to_what_their_speed_depends_on(arguments):
    command = [sys.executable, "-m", "tests.support.compile_experts", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    binaries = json.loads(result.stdout)
    assert len({binary["program"] for binary in binaries}) == 4
    for binary in binaries:
        assert binary["shared"] < 99 * 1024 and not binary["wgmma_from_registers"], binary
        if "float32" not in arguments:
            assert binary["stack"] == 0, binary
            # More would mean that threads trade their weights.
            assert binary["program"] != "_gemv_program" or binary["shared"] <= 128, binary
        if binary["program"] in ("_gemv_program", "_grouped_program"):
            assert binary["loads_16_bytes"], binary
