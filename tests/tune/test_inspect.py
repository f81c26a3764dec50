"""`optpipe inspect`, and auto as the default. What `optimize` really does is the oracle."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from transformers import CLIPConfig, CLIPImageProcessor

import optpipe
from optpipe import loading
from optpipe.families.registry import find_preset
from optpipe.loading.options import Options
from optpipe.loading.skeleton import load_skeleton
from optpipe.loading.sources import find
from optpipe.profile import load_profile
from optpipe.rules import Fidelity, Phase, Rule, Site
from optpipe.rules.registry import BUILT_IN
from optpipe.runtime.target import models_in
from optpipe.tune.survey import _rehearse
from tests.support import fake_graphs
from tests.support.loading import hub_cache  # noqa: F401
from tests.support.models import tiny_pipeline, tiny_vae
from tests.support.saved_pipelines import BUILDERS, models_fixture  # noqa: F401

WEIGHTS = shutil.ignore_patterns("*.safetensors")


def outcomes(entries):
    return {
        e["rule"]: (e["status"], sorted(e["sites"]), set(e["note"].split("; "))) for e in entries
    }


def assert_predicted(found, pipe):
    counts = {part["name"]: part["parameters"] for part in found["components"]}
    for name, model in models_in(pipe).items():
        assert counts[name] == sum(parameter.numel() for parameter in model.parameters())
    with optpipe.optimize(pipe) as applied:
        expected = outcomes(map(vars, applied.report))
    assert outcomes(rule for rule in found["rules"] if rule["in_auto"]) == expected


@pytest.mark.parametrize("name", BUILDERS)
def test_configs_alone_predict_what_optimize_does(models, device, name):
    shutil.copytree(models.folder(name), "configs", ignore=WEIGHTS)
    found, pipe = models("inspect", "configs", "--json").json, BUILDERS[name]().to(device)
    pipe.to(getattr(torch, found["dtype"]))
    assert found["type"] == type(pipe).__name__
    assert_predicted(found, pipe)
    (int8,) = [rule for rule in found["rules"] if rule["options"] == {"format": "int8"}]
    report = optpipe.optimize(pipe, {"rules": [{"quantize": {"format": "int8"}}]}).report
    assert outcomes([int8]) == outcomes(map(vars, report))


def test_a_hub_id_needs_only_its_configs(models, hub_cache):  # noqa: F811
    shutil.copytree(models.folder("sd"), "configs", ignore=WEIGHTS)
    hub_cache("some/model", "configs")
    printed = models("inspect", "some/model").out
    assert all(text in printed for text in ("CLIPTextModel", "DDIMScheduler", "No site in"))


def test_a_safety_checker_is_counted(models):
    tower = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    checker = StableDiffusionSafetyChecker(CLIPConfig(text_config=tower, vision_config=tower))
    pipe = BUILDERS["sd"]()
    pipe.register_modules(safety_checker=checker.eval(), feature_extractor=CLIPImageProcessor())
    pipe.save_pretrained("checked")
    assert_predicted(models("inspect", "checked", "--device", "cpu", "--json").json, pipe)


def test_a_checkpoint_file_is_loaded(models):
    pipe = tiny_pipeline()
    torch.save(pipe.transformer.state_dict(), "dit.pt")
    tiny_vae().save_pretrained("vae")
    flags = "--heads", 2, "--vae", "vae", "--device", "cpu", "--json"
    assert_predicted(models("inspect", "dit.pt", *flags).json, pipe)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("flux-dev", 11.9), ("sd3-medium", 2.03), ("pixart-sigma", 0.61), ("llama-2-7b", 6.74)],
)
def test_random_models_have_the_published_sizes(models, monkeypatch, name, billions):
    monkeypatch.setattr("optpipe.tune.survey._findings", lambda *_: [])
    found = models("inspect", f"random:{name}", "--json").json
    assert round(max(part["parameters"] or 0 for part in found["components"]) / 1e9, 2) == billions
    assert found["random_weights"]


def test_a_language_models_graph_follows_from_its_cache(models, monkeypatch):
    fake_graphs.install(monkeypatch)
    monkeypatch.setitem(find_preset("random:llama-2-7b")[1].config, "num_hidden_layers", 1)
    found = models("inspect", "random:llama-2-7b", "--json").json
    assert found["components"][0]["family"] == "Llama"
    assert outcomes(found["rules"])["cuda_graph"][:2] == ("applied", ["model"])


def test_rules_are_judged_for_the_device(models, monkeypatch):
    def graphs():
        return outcomes(models("inspect", "--device", "cpu", "--json").json["rules"])["cuda_graph"]

    assert graphs()[2] == {"needs a CUDA device, and the model is on cpu"}
    monkeypatch.setattr(loading, "choose_device", lambda name: torch.device("cuda"))
    assert graphs()[:2] == ("applied", ["transformer", "vae.decoder"])


def test_any_rule_is_asked_and_one_that_reads_weights_harms_no_other(models, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Prune(Rule):
        name, phase, fidelity = "prune", Phase.QUANTIZE, Fidelity.LOSSY

        def match(self, target):
            if next(target.models["vae"].parameters()).sum().item():
                yield Site("vae", None)

    monkeypatch.setitem(BUILT_IN, "prune", Prune)
    found = outcomes(models("inspect", "--json").json["rules"])
    assert "cannot tell without weights" in str(found["prune"])
    assert found["simplify_blocks"][1] == ["transformer"]


def test_the_written_profile_runs_and_so_does_each_suggestion(models):
    shutil.copytree(models.folder("dit"), "odd: #1 é")
    models("inspect", "odd: #1 é", "--write", "new/mine.yaml")
    record = models("run", "--profile", "new/mine.yaml", "--steps", 1, "--json").json
    assert record["inputs"]["model"]["source"].endswith("odd: #1 é")
    assert {entry["fidelity"] for entry in record["report"]} == {"exact", "rounding"}
    text = Path("new/mine.yaml").read_text()
    suggestions = re.findall(r"# (- (\w+).*)", text)
    assert {"quantize", "compile"} <= {name for _, name in suggestions}
    for line, name in suggestions:
        Path("tried.yaml").write_text(text.replace(f"# {line}\n", f"{line}\n"))
        assert name in [rule.name for rule in load_profile("tried.yaml").rules]

    assert "exists" in models("inspect", "--write", "new/mine.yaml", status=2).err
    assert "Cannot write" in models("inspect", "--write", "new/mine.yaml/a", status=2).err
    assert {path.name: path.read_text() for path in Path("new").iterdir()} == {"mine.yaml": text}


@pytest.mark.parametrize(("name", "tier"), [("sana-1.6b", "generic"), ("pixart-sigma", "fused")])
def test_a_denoisers_tier_on_a_gpu_is_named(monkeypatch, name, tier):
    monkeypatch.setattr("optpipe.kernels.dispatch.why_no_triton", lambda device: None)
    skeleton = load_skeleton(find(f"random:{name}"), Options(torch.device("cpu"), torch.float32))
    _, tiers = _rehearse(skeleton, load_profile("auto").rules, torch.device("cuda", 0))
    assert tiers["transformer"] == tier


def test_auto_is_brief_about_an_unknown_model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2)).eval()
    graphs, rest, _ = str(optpipe.optimize(model).report).splitlines()
    assert graphs.startswith("cuda_graph: skipped (needs a CUDA device")
    assert rest.startswith("no site in this model: concat_qkv, ")


def test_applying_auto_again_keeps_its_graphs(device):
    pipe = tiny_pipeline().to(device)
    applied = optpipe.optimize(pipe)
    pipe([1], num_inference_steps=2)
    captures = applied.stats.captures
    optpipe.optimize(pipe)
    pipe([1], num_inference_steps=2)
    assert applied.stats.captures == captures > 0


def test_the_model_may_be_named_with_the_flag_of_the_other_commands(models):
    assert models("inspect", "--model", "demo-video", "--json").json["type"] == "WanPipeline"
    assert "once" in models("inspect", "demo", "--model", "demo-video", status=2).err
