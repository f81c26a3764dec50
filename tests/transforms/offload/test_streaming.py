"""An offloaded pipeline gives the bits of a resident one, whatever else is done to it."""

import copy
import gc
import pickle
import re
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import optpipe
from optpipe.errors import InputError
from optpipe.figures import parse_memory_size
from optpipe.measure.memory import PeakMemory
from optpipe.runtime.watch import Watch
from optpipe.transforms.compile.model import ModelState
from tests.conftest import needs_fp8
from tests.matrix import FAMILIES, TEXT
from tests.runtime.test_lora import lora_for
from tests.support import unets
from tests.support.block_pipelines import BLOCK_PIPELINES
from tests.support.calls import assert_agrees, count_calls, denoise, structure_of
from tests.support.fake_link import FakeLink
from tests.support.models import tiny_transformer
from tests.support.saved_pipelines import sd_that_reads
from tests.support.text_to_image import paint, tiny_flux, with_controlnet
from tests.transforms.compile.test_generic_use import own_model

NO_GRAPHS = {"cuda_graph": {"enabled": False}}
deep_flux = partial(tiny_flux, num_layers=2, num_single_layers=3)


def profile(*rules, base="auto", **offload):
    return {"extends": base, "rules": [*rules, {"offload": offload}]}


def pair(build, gpu, *rules, base="auto", kept=0, **options):
    """A resident pipeline, and its twin that starts on the host and streams."""
    resident, pipe = build().to(gpu), build()
    optpipe.optimize(resident, {"extends": base, "rules": [*rules, NO_GRAPHS]}, **options)
    offloaded = profile(*rules, base=base, max_resident_blocks=kept)
    return resident, pipe, optpipe.optimize(pipe, offloaded, **options)


def watching(applied):
    link = applied._target.offloader.link
    return link.watching() if isinstance(link, FakeLink) else nullcontext()


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - TEXT))
def test_every_family_equals_its_resident_twin(gpu, family):
    build, call = FAMILIES[family]
    resident, pipe, applied = pair(build, gpu, strict=True)
    with watching(applied):
        assert torch.equal(call(pipe, steps=2), call(resident, steps=2))
    assert "offloaded" in applied.report["cuda_graph"].note
    assert all(p.is_cpu for name in applied.report.tiers for p in getattr(pipe, name).parameters())


@needs_fp8
@pytest.mark.parametrize(
    ("family", "keep_originals"), [("FLUX", False), ("Qwen-Image", True), ("DiT", True)]
)
def test_with_quantizing_and_step_caching(gpu, family, keep_originals):
    build, call = FAMILIES[family]
    resident, pipe, applied = pair(build, gpu, base="turbo", keep_originals=keep_originals)
    assert torch.equal(call(pipe), call(resident))
    assert "skipped 1 of" in applied.report["cache_steps"].note
    assert applied.report["quantize"].sites
    assert not applied.stats.fallbacks


@pytest.mark.parametrize("kept", [0, 1, 3, None])
def test_any_number_of_blocks_may_stay(gpu, kept):
    resident, pipe, applied = pair(deep_flux, gpu, kept=kept, strict=True)
    for seed in (0, 1):
        with watching(applied):
            assert torch.equal(paint(pipe, seed, steps=2), paint(resident, seed, steps=2))
    streamed = int(applied.report["offload"].note.split("latest call: ")[1].split()[0])
    assert streamed == 0 if kept is None else streamed >= 5 - kept


@pytest.mark.parametrize("family", ["FLUX", "DiT"])
def test_stock_blocks_stream(gpu, family):
    """Stock DiT calls a layer of its first block once more, after the last."""
    build, call = FAMILIES[family]
    resident, pipe, applied = pair(build, gpu, base="stock")
    with watching(applied):
        assert torch.equal(call(pipe, steps=2), call(resident, steps=2))


@pytest.mark.parametrize("name", ["Wan22", "Z-Image, ControlNet", "Wan, from an image"])
def test_several_networks(gpu, name):
    build, call = BLOCK_PIPELINES[name]
    resident, pipe, applied = pair(build, gpu, kept=1)
    with watching(applied):
        assert torch.equal(call(pipe, steps=3), call(resident, steps=3))


@pytest.mark.parametrize("family", ["FLUX.2", "Z-Image", "Wan", "PixArt"])
def test_no_block_is_copied_twice_in_a_pass(fake_gpu, family):
    build, call = FAMILIES[family]
    pipe = build()
    applied = optpipe.optimize(pipe, profile(max_resident_blocks=0, device="cpu"))
    call(pipe, steps=2)
    assert not applied._target.offloader.link.fetched


@pytest.mark.parametrize("rules", [(), ({"concat_qkv": {"enabled": False}},)])
def test_a_fused_unet_streams(gpu, rules):
    resident, pipe, applied = pair(unets.tiny_sdxl, gpu, *rules, strict=True)
    with watching(applied):
        assert torch.equal(unets.paint(pipe, steps=2), unets.paint(resident, steps=2))
    assert int(applied.report["offload"].note.split("latest call: ")[1].split()[0]) > 4


def test_a_unets_blocks_are_copied_in_the_order_that_they_run(fake_gpu):
    pipe = unets.tiny_sdxl()
    applied = optpipe.optimize(pipe, profile(max_resident_blocks=0, device="cpu"))
    link, counts = applied._target.offloader.link, []
    for steps in (1, 1, 2):
        link.sent.clear()
        unets.paint(pipe, steps=steps)
        counts.append(len(link.sent))
    assert f"latest call: {counts[2] - counts[1]} of" in applied.report["offload"].note


@pytest.mark.gpu
def test_a_decoding_stays_within_the_budget_that_its_refusal_names():
    pipe, size = tiny_flux(), {"height": 256, "width": 256, "steps": 1}
    pipe.vae = type(pipe.vae).from_config(pipe.vae.config, block_out_channels=(128, 256)).eval()
    optpipe.optimize(pipe, profile(max_memory="64MiB"))
    with pytest.raises(InputError, match="vae has") as refusal:
        paint(pipe, **size)
    enough = re.search(r"about (\S+)", str(refusal.value))[1]
    optpipe.optimize(pipe, profile(max_memory=enough))
    memory = PeakMemory(torch.device("cuda"))
    before = torch.cuda.memory_reserved()
    paint(pipe, **size)
    assert memory.read()["reserved"] - before <= parse_memory_size(enough, "")
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_sdxl_casts_its_vae_in_the_middle_of_a_call(gpu):
    resident, pipe, _ = pair(lambda: unets.tiny_sdxl().to(torch.float16), gpu, base="stock")
    for _ in range(2):
        assert torch.equal(unets.paint(pipe, steps=1), unets.paint(resident, steps=1))
    assert {(p.dtype, p.is_cpu) for p in pipe.vae.parameters()} == {(torch.float16, True)}


@pytest.mark.gpu
def test_the_allocator_stays_within_the_budget():
    wide = partial(tiny_flux, num_attention_heads=64, num_single_layers=12)  # 1 GiB
    expected, pipe = paint(wide().to("cuda")), wide()
    applied = optpipe.optimize(pipe, profile(base="stock", max_memory="800MiB"))
    assert pipe.transformer.x_embedder.weight.is_pinned()
    memory = PeakMemory(torch.device("cuda"))
    before = torch.cuda.memory_reserved()
    assert torch.equal(paint(pipe), expected)
    assert memory.read()["reserved"] - before <= 800 * 2**20
    assert torch.cuda.memory_reserved() - before <= 128 * 2**20
    assert "call: 0 of" not in applied.report["offload"].note


def test_a_text_encoder_streams(gpu):
    def call(pipe):
        torch.manual_seed(0)
        return pipe("a cat", num_inference_steps=1, output_type="pt").images

    resident, pipe, applied = pair(sd_that_reads, gpu)
    assert "text_encoder" in applied.report["offload"].sites
    with watching(applied):
        assert torch.equal(call(pipe), call(resident))


@torch.no_grad()
def test_compiled_blocks_are_built_and_inspected_once(gpu, traced_only, monkeypatch):
    resident, model, applied = pair(own_model, gpu, {"compile_blocks": {"cpu": True}}, strict=True)
    x = torch.ones(3, 8, device=gpu)
    expected = resident(x, 0.5)
    assert torch.equal(model(x, 0.5), expected)
    assert applied.report.tiers["model"] == "generic"
    looks = [count_calls(monkeypatch, *at) for at in ((ModelState, "__init__"), (Watch, "_record"))]
    with watching(applied):
        assert torch.equal(model(x, 0.5), expected)
    assert looks == [[], []]


@torch.no_grad()
def test_another_budget_costs_no_build(gpu, traced_only):
    for budget, misses in (("8GiB", 1), ("12GiB", 0)):
        rules = profile({"compile_blocks": {"cpu": True}}, max_memory=budget)
        applied = optpipe.optimize(model := own_model(), rules)
        model(torch.ones(3, 8, device=gpu), 0.5)
        assert applied.stats.cache_misses == misses


def test_a_lora_with_another_rank_in_each_block_hides_none(gpu):
    resident, pipe, lora = deep_flux().to(gpu), deep_flux(), {}
    for n, block in enumerate(pipe.transformer.single_transformer_blocks):
        path = f"transformer.single_transformer_blocks.{n}.proj_mlp"
        lora[f"{path}.lora_A.weight"] = torch.ones(2 + n, block.proj_mlp.in_features) / 8
        lora[f"{path}.lora_B.weight"] = torch.ones(block.proj_mlp.out_features, 2 + n) / 8
    for each in (resident, pipe):
        each.load_lora_weights(dict(lora))
    applied = optpipe.optimize(pipe, profile(base="stock", max_resident_blocks=0))
    assert torch.equal(paint(pipe, steps=2), paint(resident, steps=2))
    assert "5 of 5 blocks streamed" in applied.report["offload"].note


def test_a_fused_forward_is_not_inspected_again(gpu, monkeypatch):
    _, pipe, _ = pair(deep_flux, gpu, kept=1)
    paint(pipe, steps=1)
    records = count_calls(monkeypatch, Watch, "_record")
    paint(pipe, steps=2)
    assert not records


def test_later_changes_to_the_weights_are_seen(gpu):
    resident, pipe, _ = pair(deep_flux, gpu, kept=1, strict=True)
    lora, other = lora_for(resident.transformer, 1), deep_flux(1).transformer.state_dict()
    # Its products are exact, so that fusing it on the host rounds as on the GPU.
    lora = {name: (weight * 64).round() / 64 for name, weight in lora.items()}
    seen = paint(pipe, steps=1)
    for change in (
        lambda each: each.load_lora_weights(dict(lora)),
        lambda each: each.fuse_lora(lora_scale=0.5),
        lambda each: (each.unload_lora_weights(), each.transformer.load_state_dict(other)),
        lambda each: each.transformer.transformer_blocks[1].ff.net[2].weight.data[0].zero_(),
        lambda each: each.to(torch.float64),
    ):
        change(resident), change(pipe)
        earlier, seen = seen, paint(pipe, steps=1)
        assert torch.equal(seen, paint(resident, steps=1)), change.__code__.co_firstlineno
        assert not torch.equal(seen, earlier)


def test_a_callback_reads_and_writes_the_true_weights(gpu):
    resident, pipe, _ = pair(deep_flux, gpu, kept=2)
    weights = copy.deepcopy(pipe.transformer.state_dict())

    def callback(each, step, timestep, tensors):
        if step == 1:
            state = each.transformer.state_dict()
            torch.testing.assert_close(state, weights, rtol=0, atol=0, check_device=False)
            for weight in each.transformer.parameters():
                weight.data *= 0.9
        return tensors

    actual, expected = (paint(x, steps=3, callback_on_step_end=callback) for x in (pipe, resident))
    assert torch.equal(actual, expected)


def test_an_error_midway_leaves_the_true_weights(gpu, tmp_path):
    resident, pipe, _ = pair(deep_flux, gpu, base="stock", kept=1)
    weights = copy.deepcopy(pipe.transformer.state_dict())
    layer = pipe.transformer.single_transformer_blocks[1].proj_out
    with layer.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        paint(pipe)
    pipe.transformer.save_pretrained(tmp_path)
    saved = type(pipe.transformer).from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(paint(pipe, steps=1), paint(resident, steps=1))


def test_undo_puts_the_model_back_where_it_was(gpu):
    pipe = deep_flux().to(gpu)
    expected, structure = paint(pipe, steps=1), structure_of(pipe)
    with optpipe.optimize(pipe, profile({"quantize": {"format": "int8"}}, max_resident_blocks=0)):
        assert all(weight.is_cpu for weight in pipe.transformer.state_dict().values())
        paint(pipe, steps=1)
    assert {weight.device.type for weight in pipe.transformer.parameters()} == {gpu}
    assert structure_of(pipe) == structure
    assert torch.equal(paint(pipe, steps=1), expected)
    assert optpipe.optimize(pipe, "auto").report["cuda_graph"].status == "applied"


def test_copies_are_stock_and_a_dropped_network_is_freed(gpu):
    pipe = tiny_flux()
    expected = paint(pipe, steps=1)
    optpipe.optimize(pipe, profile())
    paint(pipe, steps=1)
    for twin in (copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))):
        assert_agrees(paint(twin, steps=1), expected)
    weight = weakref.ref(pipe.vae.decoder.conv_in.weight)
    pipe.vae = None
    gc.collect()
    assert weight() is None


def test_another_pipeline_may_share_the_networks(gpu):
    pipe, control = tiny_flux(), {"control_image": torch.ones(1, 3, 16, 16), "steps": 1}
    expected = paint(with_controlnet(tiny_flux()), **control)
    optpipe.optimize(pipe, profile(max_resident_blocks=0))
    torch.testing.assert_close(paint(with_controlnet(pipe), **control), expected, atol=5e-3, rtol=0)


def test_a_bare_model(gpu):
    model = tiny_transformer()
    expected = denoise(copy.deepcopy(model).to(gpu))
    optpipe.optimize(model, profile(base="stock"))
    with torch.inference_mode():
        assert torch.equal(denoise(model, device=gpu), expected)
    latents = torch.ones(1, 4, 8, 8, requires_grad=True)
    with pytest.raises(InputError, match="no gradient"):
        model(latents, torch.tensor([1]), torch.tensor([1]))
