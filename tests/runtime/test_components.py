"""Dropping and replacing a pipeline's networks, which frees them as in stock."""

import gc
import weakref

import pytest
import torch
import transformers
from diffusers import DiTPipeline
from tokenizers import Tokenizer, models, pre_tokenizers

import optpipe
from tests.support import llamas
from tests.support.calls import assert_agrees, generate, structure_of
from tests.support.models import tiny_pipeline, tiny_transformer, tiny_vae
from tests.support.text_to_image import paint, tiny_flux

INT8 = {"extends": "auto", "rules": [{"quantize": {"format": "int8"}}]}


def watch_weights(model):
    """A function that says whether any of the model's tensors is alive."""
    tensors = [weakref.ref(tensor) for tensor in (*model.parameters(), *model.buffers())]
    return lambda: any(tensor() is not None for tensor in tensors)


@pytest.mark.parametrize("name", ["transformer", "vae"])
@pytest.mark.parametrize("drop", [delattr, lambda pipe, name: setattr(pipe, name, None)])
def test_a_dropped_network_is_freed_at_once_with_its_graphs(device, name, drop):
    pipe = tiny_pipeline().to(device)
    applied = optpipe.optimize(pipe, INT8)
    generate(pipe)
    is_alive = watch_weights(getattr(pipe, name))
    drop(pipe, name)
    assert not is_alive()
    assert len(applied._target.graphs) == 1
    applied.undo()


def test_a_call_without_a_dropped_network_is_no_fallback(device):
    pipe = tiny_flux().to(device)
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    pipe.text_encoder_2 = transformers.T5EncoderModel(config).to(device)
    expected = paint(pipe, output_type="latent")
    optpipe.optimize(pipe, "auto", strict=True)
    alive = [watch_weights(pipe.text_encoder_2), watch_weights(pipe.vae)]
    pipe.text_encoder_2 = pipe.vae = None
    assert not any(is_alive() for is_alive in alive)
    assert_agrees(paint(pipe, output_type="latent"), expected)


@pytest.mark.parametrize(("kept", "other"), [("transformer", "vae"), ("vae", "transformer")])
def test_a_network_keeps_no_other_alive_and_can_be_optimized_anew(device, kept, other):
    pipe, fresh = tiny_pipeline().to(device), tiny_pipeline().to(device)
    expected = generate(pipe)
    optpipe.optimize(pipe, INT8)
    generate(pipe)
    setattr(fresh, kept, getattr(pipe, kept))
    is_alive = watch_weights(getattr(pipe, other))
    del pipe
    gc.collect()
    assert not is_alive()
    with optpipe.optimize(fresh, "dit_fast", strict=True) as applied:
        assert applied.report["cuda_graph"].sites == ("transformer", "vae.decoder")
        assert_agrees(generate(fresh), expected)
    assert torch.equal(generate(fresh), expected)


def test_a_network_that_is_swapped_back_is_still_fast_and_is_undone(device):
    pipe = tiny_pipeline().to(device)
    structure, denoiser = structure_of(pipe), pipe.transformer
    applied = optpipe.optimize(pipe, {"rules": ["hoist_conditioning", "cuda_graph"]}, strict=True)
    expected, stats = generate(pipe), applied.stats
    pipe.transformer = None
    pipe.transformer = denoiser
    assert torch.equal(generate(pipe), expected)
    assert applied.stats == stats
    pipe.transformer = None
    applied.undo()
    pipe.transformer = denoiser
    assert structure_of(pipe) == structure


@pytest.mark.parametrize(("name", "build"), [("transformer", tiny_transformer), ("vae", tiny_vae)])
def test_a_network_is_replaced_after_the_originals_were_freed(device, name, build):
    pipe, twin = tiny_pipeline().to(device), tiny_pipeline().to(device)
    setattr(twin, name, build(1).to(device))
    expected = optpipe.optimize(twin, INT8, keep_originals=False).report
    applied = optpipe.optimize(pipe, INT8, strict=True, keep_originals=False)
    generate(pipe)
    is_alive = watch_weights(getattr(pipe, name))
    setattr(pipe, name, build(1).to(device))
    assert optpipe.optimize(pipe, INT8, strict=True, keep_originals=False) is applied
    assert not is_alive()
    assert not applied.can_undo
    assert [entry.sites for entry in applied.report] == [entry.sites for entry in expected]
    assert_agrees(generate(pipe), generate(twin))
    assert "whole loop" in applied.report["cuda_graph"].note


def test_a_network_without_its_originals_stays_as_it_is_in_another_pipeline():
    pipe = tiny_pipeline()
    optpipe.optimize(pipe, INT8, keep_originals=False)
    expected = generate(pipe)
    pipe = DiTPipeline(**pipe.components)
    report = optpipe.optimize(pipe, "auto").report
    assert "transformer is already optimized for good" in report["simplify_blocks"].note
    assert_agrees(generate(pipe), expected)


def test_a_transformers_pipeline_is_optimized_through_its_model(device):
    model = llamas.tiny().to(device)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(model.config.vocab_size)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    profile = {"rules": ["simplify_blocks"]}
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = pipe("w5 w6 w7", **options)
    applied = optpipe.optimize(pipe, profile, strict=True)
    applied.warmup("w1 w2", **options)
    assert pipe("w5 w6 w7", **options) == expected
    assert applied.report["simplify_blocks"].sites == ("model.model",)
    assert optpipe.optimize(model, profile, strict=True) is applied
