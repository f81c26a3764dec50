"""Changes to a model in the middle of `generate` act from the token that they do in stock."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig

import optpipe
from optpipe.transforms.decode.midway import Guard
from tests.support import fake_graphs
from tests.support.calls import count_calls
from tests.support.llamas import assert_same_text, generate, tiny
from tests.support.models import randomize

CHANGED = "the model was changed between two tokens"


def with_adapters(family="Llama"):
    model = tiny(family, num_hidden_layers=1, head_dim=16)
    for name in ("second", "first"):
        model.add_adapter(LoraConfig(r=2, target_modules=["q_proj", "down_proj"]), name)
    return randomize(model, 0)


def mlp(model):
    return model.model.layers[0].mlp


def add_a_hook_that_counts(model):
    calls = count(2)
    mlp(model).register_forward_hook(lambda _, inputs, output: output * next(calls))


def negate_logits(model, inputs, outputs):
    outputs.logits.neg_()


def move_a_weight(model):
    mlp(model).up_proj.weight.data = mlp(model).up_proj.weight * 3


CHANGES = {
    "hook": add_a_hook_that_counts,
    "hook on the model": lambda m: m.register_forward_hook(negate_logits),
    "adapter": lambda m: m.set_adapter("second"),
    "no adapters": lambda m: m.disable_adapters(),
    "module": lambda m: setattr(m.model.layers[0], "mlp", torch.nn.Identity()),
    "weight in place": lambda m: mlp(m).up_proj.weight.mul_(3),
    "weight moved": move_a_weight,
}


def calling(route, act, at):
    """Options of `generate` that run `act` once, when the route is used for the nth time."""
    uses = count(1)

    def tick(result):
        return lambda *_: (next(uses) == at and act(), result)[1]

    return {
        "processor": {"logits_processor": [lambda _, scores: tick(scores)()]},
        "prefix": {"prefix_allowed_tokens_fn": tick(list(range(97)))},
        "criterion": {"stopping_criteria": [tick(False)]},
        "streamer": {"streamer": SimpleNamespace(put=tick(None), end=lambda: None)},
    }[route]


def assert_acts_as_in_stock(family, device, change, route, at):
    stock, fast = (with_adapters(family).to(device) for _ in range(2))
    unchanged, applied = generate(stock, (3,), 4), optpipe.optimize(fast, "llm_fast")
    actual, expected = (
        generate(model, (3,), 4, **calling(route, lambda m=model: CHANGES[change](m), at))
        for model in (fast, stock)
    )
    assert not torch.allclose(expected.logits[-1], unchanged.logits[-1], atol=1e-3)
    assert_same_text(actual, expected)
    assert CHANGED in applied.stats.reasons
    return applied


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("route", ["processor", "criterion"])
@pytest.mark.parametrize(("family", "at"), [("Llama", 2), ("Qwen3", 1)])
def test_a_change_acts_at_once(family, change, route, at):
    assert_acts_as_in_stock(family, "cpu", change, route, at)


@pytest.mark.parametrize(
    ("change", "route"),
    [("hook", "processor"), ("adapter", "streamer"), ("weight moved", "prefix")],
)
def test_a_graph_that_ran_ahead_is_discarded(triton_device, monkeypatch, change, route):
    if triton_device == "cpu":
        fake_graphs.see_kernels(monkeypatch)
    assert assert_acts_as_in_stock("Llama", triton_device, change, route, 2).stats.captures == 1


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_code_that_changes_nothing_keeps_the_fast_path_even_after_a_cast(family):
    stock, fast = tiny(family), tiny(family)
    optpipe.optimize(fast, "llm_fast", strict=True)
    fast.double().float()
    with torch.inference_mode():
        assert_same_text(generate(fast, **calling("criterion", None, 0)), generate(stock))


def test_a_call_without_users_code_checks_nothing_between_tokens(monkeypatch):
    model, checks = tiny(), count_calls(monkeypatch, Guard, "check")
    optpipe.optimize(model, "llm_fast", strict=True)
    generate(model, do_sample=True, top_p=0.9, repetition_penalty=1.2, eos_token_id=96)
    assert not checks
    generate(model, **calling("streamer", None, 0))
    assert checks
