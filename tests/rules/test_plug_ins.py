"""Rules from other packages, starting with the example in the manual."""

import importlib
import sys
import tomllib

import pytest
import torch

import optpipe
from optpipe.errors import ProfileError, RewriteError
from optpipe.profile import load_profile, rule_options
from optpipe.rules.concat_qkv import ConcatQkv
from optpipe.rules.registry import rule_class, rule_names
from tests.support.manual import examples_under
from tests.support.models import tiny_pipeline

EXAMPLE = examples_under("guides/extending.md", "Add a rule")
ENTRY_POINTS = tomllib.loads(EXAMPLE["toml"])["project"]["entry-points"]["optpipe.rules"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the example as pip would, with `extra` added to the end of its rule's class."""

    def install(extra="", entry_points=ENTRY_POINTS):
        source = f"from typing import Literal\n{EXAMPLE['python']}\n{extra}\n"
        (tmp_path / "my_rules.py").write_text(source)
        info = tmp_path / "my_rules-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-rules\nVersion: 1.0\n")
        lines = [f"{name} = {value}" for name, value in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[optpipe.rules]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        importlib.invalidate_caches()

    yield install
    sys.modules.pop("my_rules", None)


def sample(pipe):
    """The images, and how many times PyTorch's dropout ran in the transformer."""
    calls = []
    dropout = torch.nn.functional.dropout
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "dropout", lambda *a: calls.append(a[0]) or dropout(*a))
        generator = torch.Generator().manual_seed(0)
        images = pipe([1], num_inference_steps=2, generator=generator, output_type="np").images
    return images.tobytes(), sum(hidden.shape[-1] % 48 == 0 for hidden in calls)


def test_the_manuals_example_runs_and_is_undone(install, tmp_path):
    install()
    (tmp_path / "mine.yaml").write_text(EXAMPLE["yaml"])
    pipe = tiny_pipeline()
    images, dropouts = sample(pipe)
    assert dropouts > 0

    with optpipe.optimize(pipe, tmp_path / "mine.yaml") as applied:
        entry = applied.report["skip_dropout"]
        assert (entry.status, entry.note) == ("applied", "vae is excluded")
        assert {site.partition(".")[0] for site in entry.sites} == {"transformer"}
        assert sample(pipe) == (images, 0)
    assert sample(pipe) == (images, dropouts)


def test_a_failed_rewrite_rolls_back_every_rule(install):
    install("""
    needs = ("concat_qkv",)

    def rewrite(self, site, target):
        PassThrough(site.subject).install(target.journal)
        raise KeyError("oops")
""")
    pipe = tiny_pipeline()
    stock = sample(pipe)
    with pytest.raises(RewriteError, match="skip_dropout failed at .*oops"):
        optpipe.optimize(pipe, {"rules": ["skip_dropout"]})
    assert not any("forward" in vars(module) for module in pipe.transformer.modules())
    assert sample(pipe) == stock


def test_a_package_is_imported_only_when_named(install):
    install("raise RuntimeError('imported')", {**ENTRY_POINTS, "concat_qkv": "my_rules:Other"})
    assert rule_names().count("skip_dropout") == rule_names().count("concat_qkv") == 1
    assert load_profile({"rules": ["concat_qkv"]}).rules == (ConcatQkv(),)
    with pytest.raises(ProfileError, match="Did you mean 'skip_dropout'"):
        load_profile({"rules": ["skip_dropuot"]})


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("import not_installed", "cannot be imported from my_rules:SkipDropout: No module"),
        ("def broken(:", "cannot be imported"),
        ("del SkipDropout", "cannot be imported"),
        ("SkipDropout = print", "must be a subclass"),
        ("    name = 'another'", "name = 'skip_dropout'"),
        ("    phase = 2", "a phase and a fidelity"),
        ("    needs = ('absent',)", "no rule 'absent'"),
        ("    needs = ('cuda_graph',)", "later phase"),
        ("    needs = ('skip_dropout',)", "need one another"),
        ("    device: 'torch.device' = None", "type hints .* cannot be read"),
        ("    layers: set[str] = None", "SkipDropout.layers has a type that a profile cannot"),
        ("    level: int", "needs a value for 'level'"),
    ],
)
def test_a_broken_package_is_named(install, extra, cause):
    install(extra)
    with pytest.raises(ProfileError, match=f"^profile.*{cause}"):
        load_profile({"rules": ["skip_dropout"]})


def test_options_of_every_type(install, tmp_path):
    install("""
    mode: Literal["fast", "Safe"] = "fast"
    bits: Literal[1, 8] | None = None
    scale: float = 1.0
    size: str | int = 0
    steps: tuple[int, ...] = ()
    groups: dict[str, list[float]] = option({}, "")
""")
    path = tmp_path / "mine.yaml"

    def read(options):
        path.write_text(f"rules:\n  - SKIP_DROPOUT: {{{options}}}")
        return load_profile(path)

    profile = read("mode: SAFE, bits: 8, scale: 2, size: 3, steps: [1, 2], groups: {A: [1e-3]}")
    plug_in = rule_class("skip_dropout")
    expected = plug_in(mode="Safe", bits=8, scale=2.0, size=3, steps=(1, 2), groups={"A": [0.001]})
    assert repr(profile.rules) == repr((expected,))
    assert load_profile(profile.to_dict()).rules == (expected,)
    types = {option.name: option.type_name for option in rule_options(plug_in)}
    assert (types["bits"], types["groups"]) == ("1 | 8 | null", "dict[str, list[float]]")

    for options, cause in {
        "bits: true": "1 or 8 or null",
        "mode: fsat": "Did you mean 'fast'",
        "groups: {A: [x]}": "finite number",
        "exclude: vae": "must be a list",
        "exclude: [vae.decoder]": "whole networks",
    }.items():
        with pytest.raises(ProfileError, match=f"mine.yaml:2: .*{cause}"):
            read(options)
