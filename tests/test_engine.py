"""Ordering, reporting, roll-back, repeated use and the toggle."""

import gc
import subprocess
import sys
import weakref
from dataclasses import dataclass

import pytest
import torch
from diffusers import DiTPipeline

import optpipe
from optpipe.rules import Fidelity, Phase, Rule, Site, registry
from tests.support import llamas
from tests.support.calls import assert_agrees, generate, structure_of
from tests.support.models import tiny_pipeline, tiny_transformer


@dataclass(frozen=True, kw_only=True)
class Faulty(Rule):
    name = "faulty"
    phase = Phase.CAPTURE
    fidelity = Fidelity.LOSSY

    def match(self, target):
        yield Site("vae.decoder", target.models["vae"].decoder)

    def rewrite(self, site, target):
        target.journal.set(site.subject, "conv_act", torch.nn.Tanh())
        raise ZeroDivisionError("halfway")


@pytest.fixture
def faulty_profile(monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "faulty", Faulty)
    return {"extends": "dit_fast", "rules": ["faulty"]}


def test_rules_are_ordered_and_prerequisites_added():
    report = optpipe.optimize(tiny_pipeline(), {"rules": ["cuda_graph", "fuse_kernels"]}).report
    assert [entry.rule for entry in report] == ["simplify_blocks", "fuse_kernels", "cuda_graph"]
    assert str(report[0]) == "simplify_blocks: 1 site (added for fuse_kernels)"
    assert report["fuse_kernels"].sites == ("transformer", "vae.decoder")
    assert report["cuda_graph"].status == "skipped"
    assert "needs a CUDA device" in report["cuda_graph"].note


def test_finding_no_site_is_an_error_unless_optional():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.raises(optpipe.OptpipeError, match="concat_qkv found no site.*optional: true"):
        optpipe.optimize(model, {"rules": ["concat_qkv"]})
    report = optpipe.optimize(model, {"rules": [{"concat_qkv": {"optional": True}}]}).report
    assert (report[0].status, report[0].sites) == ("skipped", ())


def test_a_failed_rewrite_rolls_everything_back(faulty_profile):
    pipe = tiny_pipeline()
    expected, structure = generate(pipe), structure_of(pipe)
    with pytest.raises(optpipe.OptpipeError, match="faulty failed at vae.decoder: halfway"):
        optpipe.optimize(pipe, faulty_profile)
    assert structure_of(pipe) == structure
    assert torch.equal(generate(pipe), expected)


def test_a_second_profile_replaces_the_first_unless_it_fails(faulty_profile):
    pipe = tiny_pipeline()
    expected, structure = generate(pipe), structure_of(pipe)
    first = optpipe.optimize(pipe, "dit_fast")
    second = optpipe.optimize(pipe, {"rules": ["concat_qkv"]})
    assert "forward" not in vars(pipe.transformer)
    first.undo()
    with pytest.raises(optpipe.OptpipeError):
        optpipe.optimize(pipe, faulty_profile)
    assert "forward" in vars(pipe.transformer.transformer_blocks[0].attn1)
    assert_agrees(generate(pipe), expected)
    second.undo()
    assert structure_of(pipe) == structure


def test_applying_twice_leaves_one_thing_to_undo():
    pipe = tiny_pipeline()
    structure = structure_of(pipe)
    first = optpipe.optimize(pipe, "dit_fast")
    optpipe.optimize(pipe, "dit_fast")
    first.undo()
    assert structure_of(pipe) == structure


def test_optimizing_again_after_a_move_applies_what_was_skipped(request):
    pipe = tiny_pipeline()
    assert optpipe.optimize(pipe, "dit_fast").report["cuda_graph"].status == "skipped"
    pipe.to(request.getfixturevalue("device"))
    assert optpipe.optimize(pipe, "dit_fast").report["cuda_graph"].status == "applied"


def test_pipelines_that_share_a_vae(device):
    first = tiny_pipeline().to(device)
    second = DiTPipeline(tiny_transformer(1).to(device), first.vae, first.scheduler)
    expected = generate(second)
    applied = optpipe.optimize(first, "dit_fast", strict=True)
    applied.warmup(class_labels=[1, 2], num_inference_steps=1)
    other = optpipe.optimize(second, "dit_fast")
    other.warmup(class_labels=[1], num_inference_steps=3)
    assert "vae is already optimized" in other.report["fuse_kernels"].note
    assert_agrees(generate(second), expected)
    applied.undo()
    assert_agrees(generate(second), expected)


def test_a_shared_denoiser_brings_no_loss_that_a_profile_does_not_ask_for(caplog):
    first = tiny_pipeline()
    second, lossy = DiTPipeline(**first.components), {"rules": [{"quantize": {"format": "int8"}}]}
    with optpipe.optimize(first, lossy):
        with pytest.raises(optpipe.errors.ProfileError, match="run that profile's quantize"):
            optpipe.optimize(second, "auto")
        if_it_can = {"rules": [{"quantize": {"format": "int8", "optional": True}}]}
        optpipe.optimize(second, if_it_can).undo()
    assert not caplog.text.count("goes without")
    optpipe.optimize(first, "auto")
    optpipe.optimize(second, lossy)
    assert "goes without" in caplog.text


@pytest.mark.parametrize("value", ["False", "0", "OFF", " no "])
def test_the_toggle_leaves_the_pipeline_stock(monkeypatch, value):
    monkeypatch.setenv("INFERENCE_OPTIMIZE", value)
    pipe = tiny_pipeline()
    expected, structure = generate(pipe), structure_of(pipe)
    applied = optpipe.optimize(pipe, "dit_fast")
    applied.warmup(class_labels=[1], num_inference_steps=1)
    assert {entry.note for entry in applied.report} == {"INFERENCE_OPTIMIZE is off"}
    assert structure_of(pipe) == structure
    assert torch.equal(generate(pipe), expected)


@pytest.mark.parametrize("name", ["INFERENCE_OPTIMIZE", "INFERENCE_OPTIMIZE_TRITON"])
def test_an_unclear_toggle_is_an_error(monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(optpipe.OptpipeError, match=f"{name}='maybe'"):
        optpipe.optimize(tiny_pipeline(), "dit_fast")


def test_the_default_profile_comes_from_the_environment(monkeypatch):
    assert len(optpipe.optimize(tiny_pipeline()).report) == 7
    monkeypatch.setenv("OPTPIPE_PROFILE", "stock")
    assert len(optpipe.optimize(tiny_pipeline()).report) == 0


def test_only_pipelines_and_models_are_accepted():
    with pytest.raises(optpipe.OptpipeError, match="not a str"):
        optpipe.optimize("facebook/DiT-XL-2-256", "dit_fast")


def test_it_works_without_triton():
    script = """
import sys
import weakref
sys.modules["triton"] = None
import optpipe
from tests.support import llamas
from tests.support.calls import assert_agrees, generate
from tests.support.models import tiny_pipeline
pipe = tiny_pipeline()
expected = generate(pipe)
print(optpipe.optimize(pipe, "dit_fast").report)
assert_agrees(generate(pipe), expected)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Triton is not installed" in result.stdout


def test_using_the_handle_as_the_model_says_what_to_write():
    applied = optpipe.optimize(tiny_pipeline(), "stock")
    with pytest.raises(optpipe.OptpipeError, match="Keep using the model"):
        applied([0])
    with pytest.raises(AttributeError, match="Keep using the model"):
        applied.to("cpu")
    with pytest.raises(AttributeError, match=r"no attribute 'reprot'\.$"):
        applied.reprot()
    with pytest.raises(optpipe.OptpipeError, match="not an Applied"):
        optpipe.optimize(applied)
    with pytest.raises(optpipe.OptpipeError, match="then a folder's path, not a DiTPipeline"):
        optpipe.export("folder", tiny_pipeline())


@pytest.mark.parametrize("build", [tiny_pipeline, llamas.tiny])
def test_an_optimized_model_is_freed_once_it_is_dropped(build):
    pipe = build()
    model = getattr(pipe, "transformer", pipe)
    assert optpipe.optimize(pipe, "auto").report.tiers
    alive = weakref.ref(model)
    del pipe, model
    gc.collect()
    assert alive() is None
