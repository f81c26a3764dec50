"""Windows, soft caps, sinks, partial rotary and q/k norms, against transformers' own in float64."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.glm import modeling_glm as glm
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from optpipe.kernels import FUSED, PLAIN
from optpipe.kernels.attention import decode_attention, prefill_attention
from optpipe.kernels.attention.prefill_attention import AttentionOptions, as_bias
from optpipe.kernels.rotary import RotaryOptions
from tests.support.calls import distance
from tests.support.kernels import (
    BOUNDS,
    DTYPES,
    launch,
    normed,
    packed_heads,
    quick,
    random,
    tables_in_halves,
)

HEADS, KV_HEADS, SIZE, SCALE = 6, 2, 24, 0.3
ATTENTIONS = {
    "a window": {"window": 5},
    "a soft cap": {"soft_cap": 1.5},
    "sinks": {"sinks": True},
    "sinks in a window": {"sinks": True, "window": 70},
}
ROTARIES = {
    "partial": {"turned": 8},
    "in pairs": {"layout": "pairs"},
    "partial in pairs": {"layout": "pairs", "turned": 12},
    "Qwen3's norm": {"norm": "by head"},
    "Gemma's norm, partial": {"norm": "by head", "offset": 1.0, "turned": 20},
    "a norm and no rotary": {"norm": "by head", "turned": 0},
    "a norm across heads": {"norm": "across heads", "turned": 8},
}


def options_for(device, dtype, sinks=False, **options):
    return AttentionOptions(sinks=3 * random(device, dtype, HEADS) if sinks else None, **options)


def attended(query, key, value, visible, options):
    """All are [batch, heads, tokens, head size]."""
    module = SimpleNamespace(num_key_value_groups=HEADS // KV_HEADS, training=False)
    given = module, query.double(), key.double(), value.double(), visible.double().log()
    if options.sinks is None:
        return gemma2.eager_attention_forward(*given, scaling=SCALE, softcap=options.soft_cap)[0]
    module.sinks = options.sinks.double()
    return gpt_oss.eager_attention_forward(*given, scaling=SCALE)[0]


def turned_heads(query, key, turned=SIZE, layout="halves", norm=None, offset=0.0):
    """The tables and the options for our kernels, and the q and k that those should compute."""
    kind, exact, weights = (query.device, query.dtype), [query.double(), key.double()], []
    for n, x in enumerate(exact if norm else []):
        spans = x if norm == "by head" else x.flatten(2)
        weights.append(0.5 * random(*kind, spans.shape[-1]))
        exact[n] = (normed(spans, eps=0.01, rms=True) * (offset + weights[n].double())).view_as(x)
    options = RotaryOptions(layout, "rms", 0.01, *weights, weight_offset=offset)
    if not turned:
        return (None, None), options, exact
    tables = tables_in_halves(*kind, *query.shape[:2], turned)
    rotate = (neox if layout == "halves" else glm).apply_rotary_pos_emb
    exact = rotate(*exact, *(table.double() for table in tables), unsqueeze_dim=2)
    return [x if layout == "halves" else x[..., : turned // 2] for x in tables], options, exact


def check_decoding(device, dtype, lengths, attention, rotary):
    """Slots outside a row's window hold NaN for the kernel, which must not read them."""
    batch, slots, options = len(lengths) + 1, max(lengths), options_for(device, dtype, **attention)
    query, key, value = packed_heads(device, dtype, batch, 1, HEADS, KV_HEADS, SIZE)
    tables, turning, (exact_query, exact_key) = turned_heads(query, key, **rotary)
    before = random(device, dtype, len(lengths), 2, KV_HEADS, slots, SIZE)
    seen = torch.tensor(lengths, device=device).clamp(max=options.window or slots)
    visible = (torch.arange(slots, 0, -1, device=device) <= seen[:, None])[:, None, None]
    after = before.double()
    after[:, 0, :, -1], after[:, 1, :, -1] = exact_key[:-1, 0], value[:-1, 0]
    expected = attended(exact_query[:-1].transpose(1, 2), *after.unbind(1), visible, options)

    sides = (decode_attention.decode_attention, torch.nan), (decode_attention.reference, 7)
    for attend, filler in sides:
        cache = before.where(visible[..., None], filler)
        assert decode_attention.why_no_kernel(cache, HEADS) is None
        places = torch.tensor(decode_attention.locate(cache, lengths, batch), device=device)
        out = attend(query, key, value, *tables, cache, places, SCALE, options, turning)
        assert distance(out[:-1], expected.flatten(2)) < 3 * BOUNDS[dtype]
        assert not out[-1].any()
        assert distance(cache[:, :, :, -1], after[:, :, :, -1]) < 2 * BOUNDS[dtype]


@pytest.mark.parametrize("name", ATTENTIONS)
def test_decoding_with(triton_device, name):
    check_decoding(triton_device, torch.float32, [1, 5, 140], ATTENTIONS[name], {})


@pytest.mark.parametrize("name", ROTARIES)
def test_decoding_rotates(triton_device, name):
    check_decoding(triton_device, torch.float32, [3, 2], {}, ROTARIES[name])


@quick
@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from(DTYPES))
def test_decoding_in_any_window(triton_device, length, window, dtype):
    attention = {"window": window, "soft_cap": 4.0}
    check_decoding(triton_device, dtype, [length], attention, ROTARIES["Qwen3's norm"])


@pytest.mark.usefixtures("sentinels")
@pytest.mark.parametrize("name", ROTARIES)
def test_the_prefill_rotates(triton_device, name):
    query, key, _ = packed_heads(triton_device, torch.float32, 2, 2, HEADS, KV_HEADS, SIZE)
    tables, turning, exact = turned_heads(query, key, **ROTARIES[name])
    arguments = query, key, *tables, *turning
    for results in launch(FUSED.rotary, *arguments), PLAIN.rotary(*arguments):
        assert max(map(distance, results, exact)) < BOUNDS[torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (7, 0), (19, 0), (19, 4)])
def test_the_prefill_attends_with(device, monkeypatch, dtype, name, tokens, padding):
    monkeypatch.setattr(prefill_attention, "MAX_SCORES", 2 * HEADS * 19 * 5)
    options = options_for(device, dtype, **ATTENTIONS[name])
    heads = packed_heads(device, dtype, 2, 19, HEADS, KV_HEADS, SIZE)
    query, key, value = (x.transpose(1, 2) for x in heads)
    query, position = query[:, :, -tokens:], torch.arange(19, device=device)
    age = position[None, None, -tokens:, None] - position
    visible = (age >= 0) & (age < (options.window or 19)) & (position >= padding)
    bias = as_bias(visible if padding else None, dtype)
    out = prefill_attention.prefill_attention(query, key, value, bias, SCALE, options)
    expected = attended(query, key, value, visible, options)
    assert out.isfinite().all()
    assert distance(out.transpose(1, 2)[:, padding:], expected[:, padding:]) < 3 * BOUNDS[dtype]
