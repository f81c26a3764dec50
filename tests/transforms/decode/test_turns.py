"""Concurrent `generate` calls take turns by step."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from transformers import GenerationMixin

import optpipe
from tests.support import fake_graphs
from tests.support.llamas import assert_same_text, generate, tiny
from tests.support.mixtures import mixture

PATIENCE = 30


@pytest.fixture(name="pool")
def threads_with_graphs(device, monkeypatch):
    if device == "cpu":
        fake_graphs.attend_by_places(monkeypatch)
    with ThreadPoolExecutor(4) as pool:
        yield pool


def midway(act):
    """Options of `generate` that run `act` after the third new token."""
    return {"stopping_criteria": [lambda tokens, _: tokens.shape[1] == 8 and bool(act())]}


@pytest.mark.parametrize(
    ("options", "fallbacks"), [({}, 0), ({"num_beams": 2}, 1), ({"output_hidden_states": True}, 1)]
)
def test_a_short_request_ends_inside_a_long_one(device, pool, options, fallbacks):
    model, short = tiny().to(device), []
    expected = generate(model, (5,), 8, **options), generate(model, (3,), 2)
    applied = optpipe.optimize(model, "llm_fast")
    ask = midway(lambda: short.append(pool.submit(generate, model, (3,), 2).result(PATIENCE)))
    assert_same_text(generate(model, (5,), 8, **options, **ask), expected[0])
    assert_same_text(short[0], expected[1])
    assert applied.stats.fallbacks == fallbacks


def test_many_threads_share_one_graph(device, pool):
    model, lengths = tiny().to(device), [(n,) for n in range(1, 9)]
    expected = [generate(model, each, 12) for each in lengths]
    applied = optpipe.optimize(model, "llm_fast", strict=True)
    applied.warmup(expected[0].sequences[:, :1])
    captures = applied.stats.captures
    texts = pool.map(lambda each: generate(model, each, 12), lengths)
    for actual, text in zip(texts, expected, strict=True):
        assert_same_text(actual, text)
    assert applied.stats.captures == captures


def is_kept_waiting(pool, act, started):
    started.append(pool.submit(act))
    with pytest.raises(TimeoutError):
        started[0].result(0.2)


def test_undo_waits_for_a_call_that_has_stepped_aside(device, pool):
    model, undoing = tiny().to(device), []
    expected, applied = generate(model, new=8), optpipe.optimize(model, "llm_fast", strict=True)
    undo = midway(lambda: is_kept_waiting(pool, applied.undo, undoing))
    assert_same_text(generate(model, new=8, **undo), expected)
    undoing[0].result(PATIENCE)
    assert "forward" not in vars(model)


def test_a_call_may_undo_its_own_profile(device, pool):
    model = tiny().to(device)
    expected, applied = generate(model, new=8), optpipe.optimize(model, "llm_fast", strict=True)
    assert_same_text(generate(model, new=8, **midway(applied.undo)), expected)


def test_a_model_that_keeps_state_in_itself_serves_one_call_at_a_time(pool):
    model, others = tiny("RecurrentGemma", num_hidden_layers=3, lru_width=64), []
    expected = generate(model, new=8), generate(model, (3,))
    optpipe.optimize(model, "llm_fast")
    ask = midway(lambda: is_kept_waiting(pool, lambda: generate(model, (3,)), others))
    assert_same_text(generate(model, new=8, **ask), expected[0])
    assert_same_text(others[0].result(PATIENCE), expected[1])


@pytest.fixture(name="switching")
def experts_switch_on_any_device(monkeypatch):
    """As transformers has them do on a GPU."""

    @contextmanager
    def switch(model):
        earlier = model.config._experts_implementation
        model.set_experts_implementation("batched_mm")
        yield
        model.set_experts_implementation(earlier)

    monkeypatch.setattr(GenerationMixin, "_optimize_model_for_decode", switch)


@pytest.mark.usefixtures("switching")
def test_no_call_changes_the_config_of_fused_experts(device, pool, monkeypatch):
    monkeypatch.setattr("optpipe.transforms.experts.fused.why_no_triton", lambda device: None)
    if device == "cpu":
        fake_graphs.see_kernels(monkeypatch)
    model, notes = mixture().to(device), []
    expected, applied = generate(model, new=8), optpipe.optimize(model, "llm_fast", strict=True)
    applied.warmup(expected.sequences[:, :5])

    def ask():
        pool.submit(generate, model).result(PATIENCE)
        notes.append(applied.report["preallocate_cache"].note)

    assert_same_text(generate(model, new=8, **midway(ask)), expected)
    assert notes == ["latest call: prefill in a graph of 16 tokens"]


@pytest.mark.usefixtures("switching")
def test_a_call_that_switches_stock_experts_keeps_the_model(device, pool):
    model, others = mixture().to(device), []
    expected = generate(model, new=8), generate(model, (3,))
    optpipe.optimize(model, {"rules": ["preallocate_cache"]})
    ask = midway(lambda: is_kept_waiting(pool, lambda: generate(model, (3,)), others))
    assert_same_text(generate(model, new=8, **ask), expected[0])
    assert_same_text(others[0].result(PATIENCE), expected[1])


def test_a_call_that_fails_while_aside_lets_go_of_the_model(device, pool):
    model = tiny().to(device)
    expected, applied = generate(model), optpipe.optimize(model, "llm_fast", strict=True)
    with pytest.raises(ZeroDivisionError):
        generate(model, new=8, **midway(lambda: 1 / 0))
    assert_same_text(pool.submit(generate, model).result(PATIENCE), expected)
    pool.submit(applied.undo).result(PATIENCE)
