"""`optpipe.compare` on the logits and scores that a call returns."""

import pytest
import torch
from torch.nn.functional import kl_div

from tests.support import llamas
from tests.support.comparing import Scale, compare, measures, scaling, scaling_in_place


def sharper(by, **tolerance):
    return scaling(by, path="model.lm_head") | {"tolerance": tolerance}


def forward(model):
    return model(**llamas.prompts([9, 9])).logits


def test_stated_limits_judge_returned_logits():
    model = llamas.tiny()
    stock = forward(model)[-1].detach()
    chances = (1.5 * stock).log_softmax(-1), stock.log_softmax(-1)
    expected = float(kl_div(*chances, log_target=True, reduction="batchmean"))
    loose = {"max_relative_error": 1, "min_top1": 0.9}
    result = compare(model, sharper(1.5, max_kl=2 * expected, **loose), forward)
    assert result and measures(result)["KL"] == pytest.approx(expected, rel=1e-3)
    assert "KL divergence" in repr(
        compare(model, sharper(1.5, max_kl=expected / 2, **loose), forward)
    )
    assert "relative error" in repr(compare(model, sharper(1.5, max_kl=2 * expected), forward))


@pytest.mark.parametrize(
    "call",
    [
        forward,
        lambda model: forward(model)[-1, -1],
        lambda model: forward(model).index_fill(-1, torch.tensor(0), -torch.inf),
        lambda model: llamas.generate(model, (5, 3), do_sample=True, top_k=5, output_scores=True),
    ],
)
def test_a_lossy_profile_holds_logits_to_its_own_limits(call):
    model = llamas.tiny()
    result = compare(model, "llm_int8", call)
    assert result and not result.identical and "relative error" not in measures(result)
    wrong = {"extends": "llm_int8", **scaling(-1, path="model.lm_head")}
    assert not compare(model, wrong, call)


def test_limits_that_judged_nothing_are_named():
    result = compare(llamas.tiny(), "llm_int8", lambda model: forward(model).softmax(-1))
    assert "KL" not in measures(result) and "judged nothing" in result.notes[0]


def test_a_token_may_cross_samplings_cut(monkeypatch):
    model = llamas.tiny()
    call = lambda m: llamas.generate(m, new=1, do_sample=True, top_k=3, output_scores=True)  # noqa: E731
    ranked = call(model).logits[0][0].topk(4)
    head, (last, cut) = model.lm_head.weight.data, ranked.indices[2:]
    nudge = 1e-5 * ranked.values[2].sign()
    head[cut] = head[last] * (1 - nudge)

    assert not compare(model, sharper(-1), call)
    monkeypatch.setattr(Scale, "rewrite", scaling_in_place(head[int(cut)], 1 + 2 * nudge))
    result = compare(model, scaling(1), call)
    assert result and not result.identical, result
