"""A call that keeps every block on the GPU replays graphs, which end with it."""

import gc
from functools import partial

import pytest
import torch

import optpipe
from optpipe.measure.memory import PeakMemory
from optpipe.transforms.cuda_graphs import cuda, graphs
from optpipe.transforms.offload.graphs import MAX_CAPTURES, MIN_STEPS_LEFT
from optpipe.transforms.quantize import attention
from tests.conftest import needs_fp8
from tests.runtime.test_lora import lora_for
from tests.support import fake_graphs
from tests.support.block_pipelines import BLOCK_PIPELINES
from tests.support.calls import count_calls
from tests.support.fake_link import FakeLink
from tests.support.zoo_pipelines import caller, prompts, qwen_image
from tests.transforms.offload.test_streaming import pair, profile

STEPS = MIN_STEPS_LEFT + 4
# With a mask, Qwen-Image's forward cannot be captured.
unmasked = partial(caller(), steps=STEPS, true_cfg_scale=4)
pytestmark = pytest.mark.usefixtures("always_host_bound")


@pytest.fixture
def all_fake(fake_gpu, monkeypatch):
    """Its graphs too, on any machine. A pass needs 1 MB."""
    fake_graphs.install(monkeypatch)
    monkeypatch.setattr(FakeLink, "activations", 10**6)


def is_graphed(applied):
    return "step by step" in applied.report["cuda_graph"].note


@pytest.mark.parametrize("name", ["Flux2Klein", "Wan"])
def test_each_call_captures_for_the_weights_that_it_has(gpu, name):
    build, call = BLOCK_PIPELINES[name]
    resident, pipe, applied = pair(build, gpu, kept=None, strict=True)
    for calls in (1, 2):
        assert torch.equal(call(pipe, steps=STEPS), call(resident, steps=STEPS))
        assert (applied.stats.captures, is_graphed(applied)) == (calls, True)
        for weight in (*pipe.transformer.parameters(), *resident.transformer.parameters()):
            weight.data *= 0.9


@needs_fp8
def test_with_quantizing_step_caching_and_a_lora(gpu):
    resident, pipe, applied = pair(qwen_image, gpu, base="turbo", kept=None)
    for each in (resident, pipe):
        each.load_lora_weights(lora_for(qwen_image().transformer, 1, "to_k"))
    for scale in (1, 0.5):
        call = partial(unmasked, attention_kwargs={"scale": scale})
        assert torch.equal(call(pipe), call(resident))
        assert is_graphed(applied)


def test_one_probe_serves_prompts_of_every_length(gpu, monkeypatch):
    resident, pipe, applied = pair(qwen_image, gpu, kept=None)
    probes = count_calls(monkeypatch, graphs, "uncapturable_in_call")
    for length in (7, 5):
        assert torch.equal(*(unmasked(x, **prompts(x, length=length)) for x in (pipe, resident)))
    assert (len(probes), applied.stats.captures) == (1, 2)


def test_a_callbacks_write_reaches_later_steps(gpu):
    resident, pipe, applied = pair(qwen_image, gpu, kept=None)

    def callback(each, step, timestep, tensors):
        if step == 3:
            for weight in each.transformer.parameters():
                weight.data *= 0.9
        return tensors

    call = partial(unmasked, steps=STEPS + 2, callback_on_step_end=callback)
    assert torch.equal(call(pipe), call(resident))
    assert applied.stats.captures == 2


def test_a_call_that_decodes_previews_stops_capturing(gpu):
    build, call = BLOCK_PIPELINES["Flux2Klein"]
    resident, pipe, applied = pair(build, gpu, kept=None)

    def preview(each, step, timestep, tensors):
        each.vae.decode(torch.zeros(1, each.vae.config.latent_channels, 4, 4, device=gpu))
        return tensors

    call = partial(call, steps=STEPS + 5, callback_on_step_end=preview)
    assert torch.equal(call(pipe), call(resident))
    assert applied.stats.captures == MAX_CAPTURES


@needs_fp8
def test_fp8_attention_is_checked_at_each_size_before_it_is_captured(gpu, monkeypatch):
    """Its check waits for the GPU, so a capture would keep unchecked layers in 16 bits."""
    build, call = BLOCK_PIPELINES["Wan"]
    rule = {"quantize_attention": {"min_tokens": 8, "first_steps": 3}}
    resident, pipe, applied = pair(build, gpu, rule, kept=None)

    def outside_captures(*tensors, compare=attention.cosine_similarity):
        assert not graphs.is_capturing() or applied.stats.captures < 2  # The first has a warm-up.
        return compare(*tensors)

    monkeypatch.setattr(attention, "cosine_similarity", outside_captures)
    for height in (32, 96):
        assert torch.equal(*(call(x, steps=STEPS + 1, height=height) for x in (pipe, resident)))
        assert is_graphed(applied)


@pytest.mark.parametrize(
    ("kept", "steps", "why"), [(0, STEPS, "every block"), (None, MIN_STEPS_LEFT - 1, "earn")]
)
def test_no_graph_where_blocks_stream_or_the_call_is_short(gpu, kept, steps, why):
    resident, pipe, applied = pair(qwen_image, gpu, kept=kept, strict=True)
    assert torch.equal(unmasked(pipe, steps=steps), unmasked(resident, steps=steps))
    assert not applied.stats.captures
    assert why in applied.report["cuda_graph"].note


def test_strict_captures_nothing_after_its_warm_up(gpu):
    resident, pipe, applied = pair(qwen_image, gpu, kept=None, strict=True)
    size = {"height": 64, "width": 96, "output_type": "latent"}
    applied.warmup(**prompts(pipe), **size, num_inference_steps=STEPS)
    before = applied.stats.captures
    assert torch.equal(unmasked(pipe), unmasked(resident))
    assert applied.stats.captures == before > 0


def test_graphs_need_room_of_their_own_and_hold_none_after_the_call(all_fake):
    for budget, fits in (("2.4MB", False), ("3.4MB", True)):
        applied = optpipe.optimize(pipe := qwen_image(), profile(max_memory=budget, device="cpu"))
        unmasked(pipe)
        assert "call: 0 of" in applied.report["offload"].note
        assert is_graphed(applied) == fits
        gc.collect()
        assert not applied._target.offloader.link.weights()


def test_the_memory_of_a_failed_capture_is_not_taken_for_activations(all_fake, monkeypatch):
    def fail(*_):
        monkeypatch.setattr(FakeLink, "activations", 2 * 10**6)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(cuda, "record", fail)
    applied = optpipe.optimize(pipe := qwen_image(), profile(max_memory="3.4MB", device="cpu"))
    unmasked(pipe)
    assert "the capture failed" in applied.report["cuda_graph"].note
    assert "call: 0 of" in applied.report["offload"].note


def test_modulation_that_each_pass_reads_comes_before_graphs(all_fake):
    applied = optpipe.optimize(pipe := qwen_image(), profile(device="cpu"))
    offloader = applied._target.offloader
    sizes = next(iter(offloader.groups)).pin().sizes
    offloader.link.free = 2_500_000 + sizes.rest + sizes.in_passing + sum(sizes.blocks)
    unmasked(pipe)
    assert is_graphed(applied)
    offloader.link.fetched.clear()
    unmasked(pipe, steps=2, callback_on_step_end=lambda pipe, step, timestep, tensors: tensors)
    assert not offloader.link.fetched


@pytest.mark.gpu
def test_the_allocator_gets_a_graphs_memory_back():
    applied = optpipe.optimize(pipe := qwen_image(), profile(max_memory="1GiB"))
    large = partial(unmasked, pipe, height=512, width=512)
    large()
    memory, before = PeakMemory(torch.device("cuda")), torch.cuda.memory_reserved()
    for _ in range(3):
        large()
    assert is_graphed(applied)
    assert memory.read()["reserved"] - before <= 2**30
    assert torch.cuda.memory_reserved() <= before + 4 * 2**20
