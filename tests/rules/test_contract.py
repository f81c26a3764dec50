"""What every rule promises, alone and in every combination."""

import copy
import itertools
import re
from collections import Counter

import pytest
import torch
from diffusers import DiTPipeline

import optpipe
from optpipe.families.dit.fused import FusedDiT
from optpipe.kernels.dispatch import Kernel
from optpipe.rules import Fidelity, Phase
from optpipe.rules.registry import BUILT_IN
from optpipe.transforms.compile.library import Library
from optpipe.transforms.cuda_graphs.graphs import GraphCache
from optpipe.transforms.join_linears import JoinedLayers
from optpipe.transforms.quantize import fp8
from tests.conftest import needs_fp8
from tests.support import fake_graphs
from tests.support.calls import (
    FP8_BOUND,
    assert_agrees,
    count_calls,
    denoise,
    distance,
    generate,
    structure_of,
)
from tests.support.models import tiny_pipeline

# remap_keys acts while loading, and has its own tests. Builds are slow, so the rules of the compile
# phase keep the contract together, in one test. preallocate_cache keeps it in test_llama.py.
RULES = [n for n, rule in BUILT_IN.items() if rule.phase not in (Phase.WEIGHTS, Phase.COMPILE)]
RULES.remove("preallocate_cache")
RULES.remove("cache_steps")
RULES.remove("quantize_attention")  # It passes over a fused DiT, and has the same test elsewhere.
RULES.remove("offload")  # It moves the weights, and keeps the contract in its own folder.
LOSSLESS = [name for name in RULES if BUILT_IN[name].fidelity is not Fidelity.LOSSY]
PROOF_OF_RUNNING = {
    "concat_qkv": (JoinedLayers, "projection"),
    "simplify_blocks": (FusedDiT, "_denoise"),
    "hoist_conditioning": (FusedDiT, "modulation_table"),
    "fuse_kernels": (Kernel, "_dispatch"),
    "quantize": (fp8, "scaled_linear"),
    "cuda_graph": (GraphCache, "run"),
}
COMBINATIONS = [names for n in range(2, 6) for names in itertools.combinations(LOSSLESS, n)]
COMBINATIONS += [(name, "quantize") for name in LOSSLESS] + [tuple(RULES)]


def case(*names):
    marks = [needs_fp8] if "quantize" in names else []
    return pytest.param(names[0] if len(names) == 1 else names, marks=marks, id="+".join(names))


def bound_for(*names):
    return 2e-4 if set(names) <= set(LOSSLESS) else FP8_BOUND


@pytest.mark.parametrize("name", [case(name) for name in RULES])
def test_rule_keeps_the_contract(device, monkeypatch, name):
    pipe, bystander = tiny_pipeline().to(device), tiny_pipeline().to(device)
    expected, structure = generate(pipe), structure_of(pipe)
    weights = copy.deepcopy(pipe.transformer.state_dict())
    calls = count_calls(monkeypatch, *PROOF_OF_RUNNING[name])

    applied = optpipe.optimize(pipe, {"rules": [name]}, strict=True)
    assert applied.report[name].status == "applied"
    assert applied.report[name].sites
    assert torch.equal(generate(bystander), expected)
    assert type(bystander) is DiTPipeline
    assert not calls

    actual = generate(pipe)
    assert calls
    assert_agrees(actual, expected, bound_for(name))
    if BUILT_IN[name].fidelity is Fidelity.EXACT:
        assert torch.equal(actual, expected)
    state = pipe.transformer.state_dict()
    assert list(state) == list(weights)
    torch.testing.assert_close(state, weights, rtol=0, atol=0, check_device=name in LOSSLESS)

    assert optpipe.optimize(pipe, {"rules": [name]}, strict=True) is applied
    assert torch.equal(generate(pipe), actual)

    applied.undo()
    calls.clear()
    assert torch.equal(generate(pipe), expected)
    assert structure_of(pipe) == structure
    assert not calls


@pytest.mark.sweep
def test_the_compile_phase_keeps_the_contract_on_top_of_every_other_rule(
    device, monkeypatch, tmp_path
):
    pipe, tuned = tiny_pipeline(num_layers=1).to(device), tiny_pipeline(1, num_layers=1).to(device)
    expected, expected_tuned = generate(pipe), generate(tuned, (3, 9, 27))
    unguided, structure = generate(pipe, guidance=1), structure_of(pipe)
    weights = copy.deepcopy(pipe.transformer.state_dict())
    fake_graphs.see_libraries(monkeypatch)
    calls = count_calls(monkeypatch, Library, "run")
    profile = {"extends": "dit_static", "rules": [{"compile": {"dump_graph": str(tmp_path)}}]}

    applied = optpipe.optimize(pipe, profile, strict=True)
    for name in ("compile", "delete_passes", "cache_static_model"):
        assert applied.report[name].sites == ("transformer", "vae.decoder")
    assert torch.equal(generate(tuned, (3, 9, 27)), expected_tuned)
    assert not calls

    actual = generate(pipe)
    assert len({library for library, _ in calls}) == 2
    assert_agrees(actual, expected)
    assert_agrees(generate(pipe, guidance=1), unguided)
    assert (applied.stats.cache_misses, applied.stats.captures) == (2, 3)
    assert "whole loop" in applied.report["cuda_graph"].note
    torch.testing.assert_close(pipe.transformer.state_dict(), weights, rtol=0, atol=0)
    graph = next(tmp_path.glob("transformer-*.graph.txt")).read_text()
    assert "torch.ops.optpipe.gated_adaptive_norm" in graph
    assert re.search(r", 144\].* = torch.ops.aten.linear", graph)  # q, k and v, 48 wide each.

    assert optpipe.optimize(pipe, profile, strict=True) is applied
    assert torch.equal(generate(pipe), actual)

    with optpipe.optimize(tuned, "dit_static", strict=True) as second:
        assert_agrees(generate(tuned, (3, 9, 27)), expected_tuned)
    assert (second.stats.cache_hits, second.stats.cache_misses) == (2, 0)

    applied.undo()
    calls.clear()
    assert torch.equal(generate(pipe), expected)
    assert structure_of(pipe) == structure
    assert not calls


@pytest.mark.parametrize("names", [case(*names) for names in COMBINATIONS])
def test_rules_combine_in_any_order(device, names):
    pipe = tiny_pipeline().to(device)
    expected = generate(pipe, (3, 9)), denoise(pipe.transformer)
    with optpipe.optimize(pipe, {"rules": list(reversed(names))}, strict=True) as applied:
        assert {entry.status for entry in applied.report} == {"applied"}
        assert_agrees(generate(pipe, (3, 9)), expected[0], bound_for(*names))
        assert_agrees(denoise(pipe.transformer), expected[1], bound_for(*names))
    assert torch.equal(generate(pipe, (3, 9)), expected[0])


def test_the_comparison_notices_swapped_shift_and_scale(device, monkeypatch):
    pipe, right = tiny_pipeline().to(device), FusedDiT._norm
    expected = generate(pipe)
    monkeypatch.setattr(FusedDiT, "_norm", lambda *a: right(*a[:3], a[4], a[3], *a[5:]))
    optpipe.optimize(pipe, "dit_fast")
    assert distance(generate(pipe), expected) > 0.05


@pytest.mark.parametrize(
    "config",
    [
        {"out_channels": 4},
        {"norm_elementwise_affine": True, "norm_eps": 0.1},
        {"attention_bias": False},
        {"activation_fn": "geglu"},
        {"activation_fn": "gelu", "patch_size": 4, "dropout": 0.5},
    ],
    ids=str,
)
def test_other_dit_configurations(device, config):
    pipe = tiny_pipeline(**config).to(device)
    expected = generate(pipe)
    optpipe.optimize(pipe, "dit_fast", strict=True)
    assert_agrees(generate(pipe), expected)


def triton_launches(monkeypatch, pipe):
    launches = {}
    for name in ("adaptive_norm", "flash_attention", "group_norm", "bias_residual"):
        launches[name] = count_calls(monkeypatch, getattr(optpipe.kernels, name), "launch")
    images = generate(pipe, steps=1, guidance=1)
    return images, +Counter({module: len(calls) for module, calls in launches.items()})


def test_triton_kernels_run_in_the_pipeline_and_only_they_obey_their_switch(
    triton_device, monkeypatch
):
    # The attention kernel needs these 256 tokens.
    pipe = tiny_pipeline(sample_size=16, patch_size=1).to(triton_device)
    exact = generate(pipe, steps=1, guidance=1)
    pipe.transformer.half()
    pipe.vae.half()
    noise = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(torch, "randn", lambda shape, dtype, **_: noise.to(dtype))
    stock_error = distance(generate(pipe, steps=1, guidance=1), exact)
    profile = {"rules": ["concat_qkv", "fuse_kernels"]}

    with optpipe.optimize(pipe, profile):
        images, launches = triton_launches(monkeypatch, pipe)
    assert launches == {
        "adaptive_norm": 5,
        "flash_attention": 2,
        "group_norm": 39,
        "bias_residual": 7,
    }
    assert distance(images, exact) < 1.5 * stock_error

    monkeypatch.setenv("INFERENCE_OPTIMIZE_TRITON", "False")
    with optpipe.optimize(pipe, profile) as applied:
        images, launches = triton_launches(monkeypatch, pipe)
    assert not launches
    assert {entry.status for entry in applied.report} == {"applied"}
    assert "INFERENCE_OPTIMIZE_TRITON is off" in applied.report["fuse_kernels"].note
    assert distance(images, exact) < 1.5 * stock_error
