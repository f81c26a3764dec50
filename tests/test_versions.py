"""What a new release of a library could break. `make test-newest` runs this with the newest."""

from functools import wraps

import pytest
import torch
from transformers import DynamicCache

import optpipe
from optpipe.families.decoder.fused import FusedLanguageModel
from optpipe.transforms.decode.cache_keyword import OLD, cache_keyword
from tests import matrix
from tests.support import fake_graphs, llamas
from tests.support.calls import count_calls, distance


@pytest.mark.parametrize("family", matrix.FAMILIES)
def test_auto_equals_stock_with_no_fallback(request, device, monkeypatch, family):
    if family in matrix.TEXT and device == "cpu":  # A step's graph needs our kernel.
        request.getfixturevalue("triton_device")
        fake_graphs.see_kernels(monkeypatch)
    request.getfixturevalue("always_host_bound")
    build, call = matrix.FAMILIES[family]
    pipe = build().to(device)
    expected, applied = call(pipe), optpipe.optimize(pipe, "auto", strict=True)
    assert distance(call(pipe), expected) < 2e-4
    assert applied.stats.captures
    assert bool(applied.report["simplify_blocks"].sites) == (family != "Other causal")


@pytest.mark.parametrize("keyword", sorted({OLD, cache_keyword()}))
@torch.no_grad()
def test_a_cache_may_be_given_by_each_keyword_that_stock_takes(monkeypatch, keyword):
    def continued(model):
        cache, tokens = DynamicCache(config=model.config), llamas.prompts((6,))["input_ids"]
        model(tokens[:, :3], **{keyword: cache})
        hidden = model.model(tokens[:, 3:5], **{keyword: cache}).last_hidden_state
        return hidden, llamas.generate(model, (6,), **{keyword: cache})

    stock, fast, runs = (
        llamas.tiny(),
        llamas.tiny(),
        count_calls(monkeypatch, FusedLanguageModel, "compute"),
    )
    optpipe.optimize(fast, "llm_fast", strict=True)
    (expected_hidden, expected), (hidden, actual) = continued(stock), continued(fast)
    assert distance(hidden, expected_hidden) < 1e-5
    llamas.assert_same_text(actual, expected)
    assert len(runs) == 3  # The steps that follow the prefill are not among them.


def test_a_patch_from_a_users_own_package_named_kernels_is_run(monkeypatch):
    model = llamas.tiny()
    attention = type(model.model.layers[0].self_attn)
    patch = eval(
        "lambda *args, **kwargs: (stock(*args, **kwargs)[0] * 2, None)",
        {"__name__": "kernels.attention", "stock": attention.forward},
    )
    monkeypatch.setattr(attention, "forward", wraps(attention.forward)(patch))
    expected = llamas.generate(model)
    optpipe.optimize(model, "auto")
    llamas.assert_same_text(llamas.generate(model), expected)
