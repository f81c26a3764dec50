"""Joined projections in each kind of diffusers attention."""

import pytest
import torch
from diffusers.models.attention_processor import (
    Attention,
    AttnProcessor,
    JointAttnProcessor2_0,
    SlicedAttnProcessor,
)
from diffusers.models.transformers.transformer_flux import FluxAttention
from torch import nn
from torch.nn import functional

import optpipe
from tests.support.calls import assert_agrees, count_calls
from tests.support.models import randomize

PROFILE = {"rules": ["concat_qkv"]}
SIZES = {"heads": 2, "dim_head": 8}
JOINT = {"added_kv_proj_dim": 16, "context_pre_only": False, **SIZES}
# By name: the attention, the width of its second input if any, and the matmuls saved.
KINDS = {
    "self": (lambda: Attention(16, bias=True, **SIZES), None, 2),
    "no bias, qk norm": (lambda: Attention(16, qk_norm="rms_norm", **SIZES), None, 2),
    "cross": (lambda: Attention(16, cross_attention_dim=12, **SIZES), 12, 1),
    "cross of equal width": (lambda: Attention(16, cross_attention_dim=16, **SIZES), 16, 1),
    "self, given a context": (lambda: Attention(16, **SIZES), 16, 0),
    "classic processor": (lambda: Attention(16, processor=AttnProcessor(), **SIZES), None, 2),
    "sliced": (lambda: Attention(16, processor=SlicedAttnProcessor(1), **SIZES), None, 2),
    "joint": (lambda: Attention(16, processor=JointAttnProcessor2_0(), **JOINT), 16, 4),
    "flux": (lambda: FluxAttention(16, **JOINT), 16, 4),
}


def stored_bytes(model):
    storages = [parameter.untyped_storage() for parameter in model.parameters()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_fewer_matmuls_same_result_same_memory(monkeypatch, kind):
    build, context_width, saved = KINDS[kind]
    attention = randomize(build())
    nested = nn.ModuleDict({"outer": nn.Sequential(nn.Sequential(attention))})
    torch.manual_seed(0)
    inputs = torch.randn(2, 5, 16), context_width and torch.randn(2, 3, context_width)
    matmuls = count_calls(monkeypatch, functional, "linear")
    expected, keys, size = attention(*inputs), list(nested.state_dict()), stored_bytes(nested)
    stock_matmuls = len(matmuls)

    assert optpipe.optimize(nested, PROFILE).report[0].sites == ("model.outer.0.0",)
    matmuls.clear()
    torch.testing.assert_close(attention(*inputs), expected)
    assert len(matmuls) == stock_matmuls - saved
    assert (list(nested.state_dict()), stored_bytes(nested)) == (keys, size)


@torch.no_grad()
def test_a_processor_that_changes_the_input_between_projections():
    def processor(attention, x, **_):
        query = attention.to_q(x)
        return query + attention.to_k(x.mul_(2)) + attention.to_v(x + 1)

    attention = randomize(Attention(16, processor=processor, **SIZES))
    expected = attention(torch.ones(1, 2, 16))
    optpipe.optimize(attention, PROFILE)
    assert_agrees(attention(torch.ones(1, 2, 16)), expected)
    with torch.inference_mode():
        assert_agrees(attention(torch.ones(1, 2, 16)), expected)


@torch.no_grad()
def test_a_projection_called_alone_or_replaced():
    attention, x = randomize(Attention(16, **SIZES)), torch.randn(1, 2, 16)
    applied = optpipe.optimize(attention, PROFILE)
    attention(x)
    assert torch.equal(attention.to_k(x), x @ attention.to_k.weight.T)
    attention.to_k = nn.Linear(16, 16)
    actual = attention(x)
    applied.undo()
    assert_agrees(actual, attention(x))


def test_attention_that_is_already_fused_is_skipped_with_the_reason():
    attention = Attention(16, **SIZES)
    attention.fuse_projections()
    assert "fused already" in optpipe.optimize(attention, PROFILE).report[0].note
