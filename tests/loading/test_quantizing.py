"""Quantizing while loading. The oracle is the stock model, loaded whole and then optimized."""

import copy
import json
import re
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import optpipe
from optpipe.loading import quantizing
from optpipe.loading.pages import drop_clean_pages
from optpipe.runs import subject
from optpipe.runs.identity import weights_fingerprint
from optpipe.runtime.target import models_in
from optpipe.transforms.quantize.layers import QuantizedLayer
from optpipe.transforms.quantize.sites import FORMATS
from tests.support import llamas, presets, text_to_image
from tests.support.loading import WEIGHTS, edit_weights, load, refused
from tests.support.models import randomize, tiny_pipeline
from tests.support.saved_pipelines import models_fixture  # noqa: F401
from tests.support.text_harness import save_llama, shrink_random_llamas

SMAPS = Path("/proc/self/smaps")


def rules(**options):
    return {"rules": [{"concat_qkv": {"optional": True}}, {"quantize": options}]}


def quantized(pipe):
    return {
        f"{name}.{path}": type(layer)
        for name, model in models_in(pipe).items()
        for path, layer in model.named_modules()
        if isinstance(layer, QuantizedLayer)
    }


def tensors(pipe):
    return {
        f"{name}.{key}": (tensor.dtype, tensor.shape, tensor.detach().float().tolist())
        for name, model in models_in(pipe).items()
        for key, tensor in (*model.named_parameters(), *model.named_buffers())
    }


def assert_as_if_whole(source, profile, **options):
    whole = load(source, profile=profile, **options)
    fingerprint = weights_fingerprint(whole)
    expected = optpipe.optimize(whole, profile).report["quantize"]
    streamed = load(source, profile=profile, quantize=True, **options)
    assert quantized(streamed) == quantized(whole) != {}
    assert tensors(streamed) == tensors(whole)
    assert weights_fingerprint(streamed) == fingerprint
    assert optpipe.optimize(streamed, profile).report["quantize"] == expected
    return streamed


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_pipeline_and_its_text_encoder(device, dtype):
    """In float16, Wan and T5 keep some layers in float32."""
    profile = rules(
        format="int8", components=["transformer", "text_encoder"], exclude=["attn1.to_k"]
    )
    pipe = assert_as_if_whole("demo-video", profile, dtype=dtype, device=device)
    assert any(path.startswith("text_encoder") for path in quantized(pipe))
    assert not any("attn1.to_q" in path for path in quantized(pipe))
    for model in models_in(pipe).values():
        assert "quantization_config" not in model.config
        assert not getattr(model, "is_quantized", False)
        model.to(torch.float32)


@pytest.mark.parametrize("format", FORMATS)
def test_a_language_model_in_shards(tmp_path, format):
    model = llamas.tiny(tie_word_embeddings=True, hidden_size=128, intermediate_size=128)
    model.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="100KB")
    model = assert_as_if_whole(tmp_path, rules(format=format, exclude_sensitive=False))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_gpt2(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50, n_positions=8)
    randomize(transformers.GPT2Model(config)).save_pretrained(tmp_path)  # Keys with no prefix.
    config.architectures = None
    config.save_pretrained(tmp_path)
    assert_as_if_whole(tmp_path, rules(format="int8"))


def test_seeded_models(monkeypatch, device):
    shrink_random_llamas(monkeypatch)
    for source in ("random:llama-2-7b", presets.shrink(monkeypatch, "random:wan-a14b")):
        assert_as_if_whole(source, rules(format="int8"), dtype="bfloat16", device=device)


def test_remapped_keys(tmp_path):
    tiny_pipeline().save_pretrained(tmp_path)
    edit_weights(tmp_path / WEIGHTS, lambda old: {f"net.{key}": old[key] for key in old})
    profile = {"rules": [{"remap_keys": {"rename": {r"^net\.": ""}}}, "quantize"]}
    assert_as_if_whole(tmp_path, profile)


def test_misfits_are_still_refused(tmp_path):
    save_llama(tmp_path)
    key = "model.layers.0.mlp.up_proj.weight"
    edit_weights(tmp_path / "model.safetensors", lambda old: old | {key: old[key][1:]})
    with refused(f"Of the wrong shape: {key}"):
        load(tmp_path, profile="llm_int8", quantize=True)
    edit_weights(tmp_path / "model.safetensors", lambda old: {k: old[k] for k in old if k != key})
    with refused(f"Missing: '{key}'"):
        load(tmp_path, profile="llm_int8", quantize=True)
    with refused("Add profile="):
        load(tmp_path, quantize=True)


def test_running_out_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(quantizing, "encode_weight", full)
    with pytest.raises(torch.OutOfMemoryError):
        load(save_llama(tmp_path), profile="llm_int8", quantize=True)


def test_the_switch_leaves_it_stock(monkeypatch):
    monkeypatch.setenv("INFERENCE_OPTIMIZE", "off")
    assert not quantized(load("demo", profile="dit_turbo", quantize=True))


def test_undo_keeps_the_layers():
    pipe = load("demo", profile="dit_turbo", quantize=True)
    before = quantized(pipe)
    optpipe.optimize(pipe, "dit_turbo").undo()
    assert quantized(copy.deepcopy(pipe.transformer)) and quantized(pipe) == before


def resident_bytes(file):
    found = re.findall(rf"{re.escape(str(file))}\n(?:.*\n)*?Rss: +(\d+)", SMAPS.read_text())
    return sum(map(int, found)) * 1024


@pytest.mark.skipif(not SMAPS.exists(), reason="reads /proc")
@pytest.mark.parametrize("library", ["diffusers", "transformers"])
def test_weights_are_dropped_as_they_are_read(tmp_path, monkeypatch, library):
    """scripts/measure_loading.py measures a whole process, at a size where that shows."""
    if library == "diffusers":
        text_to_image.tiny_flux().save_pretrained(tmp_path)
        file = tmp_path / WEIGHTS
    else:
        file = save_llama(tmp_path) / "model.safetensors"
    given, resident, take = [], [], quantizing.Quantizer.take

    def watched(self, key, weight):
        assert sum(earlier() is not None for earlier in given) <= 1
        given.append(weakref.ref(weight))
        result = take(self, key, weight)
        resident.append(resident_bytes(file))
        return result

    monkeypatch.setattr(quantizing.Quantizer, "take", watched)
    load(tmp_path, profile=rules(format="int8"), quantize=True, dtype="float16")
    assert len(given) > 10 and resident[len(resident) // 2 :].count(0) > 1


@pytest.mark.skipif(not SMAPS.exists(), reason="reads /proc")
def test_dropping_pages_loses_no_write(tmp_path):
    save_file({"x": torch.ones(2**14)}, file := tmp_path / "x.safetensors")
    read, written = (load_file(file)["x"] for _ in range(2))
    written += read
    before = resident_bytes(file)
    drop_clean_pages([file])
    assert resident_bytes(file) < before
    assert (read == 1).all() and (written == 2).all()


def test_run_never_loads_the_model_whole(models, monkeypatch):
    monkeypatch.setattr("optpipe.transforms.quantize.sites.quantize_layer", None)
    result = models.run("flux", "--profile", "turbo", "--out", "run", "--json")
    assert next(entry for entry in result.json["report"] if entry["rule"] == "quantize")["sites"]


@pytest.mark.parametrize("name", ["dit", "llama"])
def test_a_baseline_that_does_not_fit_is_offloaded(models, monkeypatch, tmp_path, name, device):
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of the time.
    profile = tmp_path / "int8.yaml"
    loose = {"min_psnr": 20, "max_relative_error": 0.5, "max_kl": 0.1, "min_top1": 0.5}
    profile.write_text(json.dumps(rules(format="int8") | {"tolerance": loose}))
    flags = "--profile", profile, "--device", device, "--dtype", "float32", "--check", "--json"

    def run(*more):
        if name != "llama":
            return models.run(name, *flags, *more).json
        text = "--prompt", "a", "--max-new-tokens", 3
        return models("run", "--model", save_llama(tmp_path / "llama"), *text, *flags, *more).json

    resident = run("--out", "resident")
    monkeypatch.setattr(subject, "free_memory", lambda device: 0)
    offloaded = run("--out", "offloaded", "--min-speedup", 0.001, "--repeats", 1)
    assert offloaded["gate"]["diff"]["rows"] == resident["gate"]["diff"]["rows"]
    assert "blocks offloaded" in str(offloaded["gate"]["diff"]["notes"])
    assert "blocks offloaded" in str(offloaded["notes"])
    assert "offloaded." not in str(resident)


@pytest.mark.gpu
def test_under_offload_the_weights_never_gather_on_the_gpu(models):
    profile = {"extends": "low_memory", "rules": [{"quantize": {"format": "int8"}}]}
    pipe = optpipe.load("demo-video", profile=profile, quantize=True)
    assert quantized(pipe) and all(buffer.is_cpu for buffer in pipe.transformer.buffers())
    flags = "--device", "cuda", "--dtype", "float32", "--max-memory", "2GiB", "--check"
    models.run("flux", "--profile", "stock", *flags)
