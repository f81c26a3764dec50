"""The registry, and families from other packages, starting with the example in the manual."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import diffusers
import pytest
import torch

import optpipe
from optpipe.errors import InputError
from optpipe.families import registry
from optpipe.families.declaration import import_class
from optpipe.families.registry import BUILT_IN, family_of
from optpipe.families.sites import fused_class
from tests.support import presets
from tests.support.manual import examples_under

SOURCE = Path(optpipe.__file__).parent
EXAMPLE = examples_under("guides/extending.md", "Add a model family")
ENTRY_POINTS = tomllib.loads(EXAMPLE["toml"])["project"]["entry-points"]["optpipe.families"]
TINY = """
AURA_FLOW.tiny.update(num_mmdit_layers=1, num_single_dit_layers=2, num_attention_heads=2)
AURA_FLOW.tiny.update(attention_head_dim=16, joint_attention_dim=16, caption_projection_dim=32)
"""
FUSED = """
from dataclasses import replace
from optpipe.families.shared.fused import FusedForward

class Negated(FusedForward):
    @staticmethod
    def unsupported_reasons(model):
        yield from ["it is training"] * model.training

    def compute(self, *args, **kwargs):
        return (-self.inner(*args, **kwargs)[0],)

AURA_FLOW = replace(AURA_FLOW, fused="my_family:Negated")
"""


def forget():
    registry._plug_ins.cache_clear()
    registry._declared.clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the example as pip would, with `extra` added to its end."""

    def install(extra="", entry_points=ENTRY_POINTS):
        (tmp_path / "my_family.py").write_text(f"{EXAMPLE['python']}{TINY}{extra}\n")
        info = tmp_path / "my_family-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-family\nVersion: 1.0\n")
        lines = [f"{name} = {value}" for name, value in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[optpipe.families]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        importlib.invalidate_caches()
        forget()

    yield install
    sys.modules.pop("my_family", None)
    forget()


def test_the_manuals_example_loads_runs_and_keeps_its_layers(install, monkeypatch):
    install()
    pipe = optpipe.load(presets.shrink(monkeypatch, "random:aura-flow"), device="cpu", layers=1)
    assert len(pipe.transformer.single_transformer_blocks) == 1
    assert presets.sample(pipe).std() > 0
    for sensitive in (True, False):
        rule = {"quantize": {"format": "int8", "exclude_sensitive": sensitive}}
        with optpipe.optimize(pipe, {"rules": [rule]}) as applied:
            entry = applied.report["quantize"]
            assert any(".ff_context." in site for site in entry.sites) != sensitive
            assert any(".ff." in site for site in entry.sites)


def test_a_packages_fused_forward_runs_where_it_says_that_it_can(install):
    install(FUSED)
    pipe = presets.tiny_pipeline_of(family_of(diffusers.AuraFlowTransformer2DModel))
    stock = presets.sample(pipe)
    with optpipe.optimize(pipe, "auto") as applied:
        assert applied.report["simplify_blocks"].sites == ("transformer",)
        assert not applied.report["hoist_conditioning"].sites
        assert (presets.sample(pipe) - stock).abs().max() > 0.01
    assert torch.equal(presets.sample(pipe), stock)
    pipe.transformer.train()
    with optpipe.optimize(pipe, "auto") as applied:
        assert "it is training" in applied.report["simplify_blocks"].note


def test_a_package_is_imported_only_for_its_class_or_an_unknown_preset(install):
    install("raise RuntimeError('imported')", ENTRY_POINTS | {"SD3Transformer2DModel": "x:y"})
    assert family_of(diffusers.SD3Transformer2DModel).name == "SD3"
    assert family_of(diffusers.LatteTransformer3DModel) is None
    assert registry.find_preset("random:sdxl")[1].depth == 10
    with pytest.raises(InputError, match="cannot be imported from my_family:AURA_FLOW: imported"):
        optpipe.load("random:aura-flow")


def test_a_package_replaces_a_family_that_has_no_fused_forward(install):
    sana = "SanaTransformer2DModel"
    install(f"SANA = Family(name='Mine', classes=('{sana}',))", {sana: "my_family:SANA"})
    assert family_of(diffusers.SanaTransformer2DModel).name == "Mine"


@pytest.mark.parametrize("value", ["print", "Family(name='Other', classes=('UNet1DModel',))"])
def test_a_wrong_declaration_is_named(install, value):
    install(f"AURA_FLOW = {value}")
    with pytest.raises(InputError, match="my_family:AURA_FLOW must be .* AuraFlowTransformer2D"):
        family_of(diffusers.AuraFlowTransformer2DModel)


@pytest.mark.parametrize("family", BUILT_IN, ids=lambda family: family.name)
def test_every_name_in_a_declaration_exists(family):
    assert all(family_of(import_class(name)) is family for name in family.classes)
    for name in (family.fused, family.sampler, family.loader, family.context_parallel):
        assert name is None or isinstance(import_class(name), type)


def test_a_subclass_keeps_the_fused_forward_unless_it_has_its_own():
    stock = diffusers.SD3Transformer2DModel
    tiny = family_of(stock).tiny
    plain, own = (type("Mine", (stock,), body) for body in ({}, {"forward": lambda self: 0}))
    assert family_of(plain) is family_of(own) is family_of(stock)
    assert fused_class(plain(**tiny)) is fused_class(stock(**tiny)) is not None
    assert fused_class(own(**tiny)) is None
    assert family_of(type(stock.__name__, (), {})) is None
    assert family_of(import_class("diffusers.models.autoencoders.autoencoder_dc:Decoder")) is None


def test_the_registry_imports_no_torch():
    code = "import sys, optpipe.families.registry; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_code_outside_the_families_names_a_model():
    pattern = re.compile(r"DiT|(?i:flux|sd3|sdxl|pixart|llama|qwen|(\b|_)(dit|wan|sana)(\b|_))")
    found = []
    for path in SOURCE.rglob("*.py"):
        if not {"families", "models", "originals"} & set(path.relative_to(SOURCE).parts):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                names = (getattr(node, field, None) for field in ("id", "attr", "name", "module"))
                found += [(path.name, name) for name in names if pattern.search(str(name))]
    assert not found
