"""Profiles that are read: their sources, spellings and `extends`."""

import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest

from optpipe.errors import InputError, ProfileError
from optpipe.profile import RuleOption, Tolerance, load_profile, rule_options, shipped_profiles
from optpipe.rules.concat_qkv import ConcatQkv
from optpipe.rules.cuda_graph import CudaGraph
from optpipe.rules.fuse_kernels import FuseKernels
from optpipe.rules.remap_keys import RemapKeys

ROOT = Path(__file__).parents[2]
SAMPLE = """\
description: Café
dtype: float16
rules:
  - concat_qkv
  - cuda_graph:
      max_graphs: 10
tolerance: {max_relative_error: 1e-3}
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("cp1252"),
        codecs.BOM_UTF16_LE + SAMPLE.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
        SAMPLE.upper().replace("CAFÉ", "Café"),
        f"---\nversion: 1\n{SAMPLE}...\n",
        SAMPLE.replace("concat_qkv", "concat_qkv:"),
        SAMPLE.replace("concat_qkv", "concat_qkv: {}"),
        SAMPLE.replace("10", "010"),
        SAMPLE.replace(" ", "\N{NO-BREAK SPACE}"),
    ],
    ids=range(12),
)
def test_spellings_of_one_profile(content):
    profile = load_profile(write("mine.yaml", content))
    assert (profile.name, profile.description, profile.dtype) == ("mine", "Café", "float16")
    assert profile.rules == (ConcatQkv(), CudaGraph(max_graphs=10))
    assert profile.tolerance == Tolerance(max_relative_error=0.001)


def test_patterns_keep_their_case_and_spelling():
    path = write("p.yaml", "rules:\n  - REMAP_KEYS: {Rename: {a: no, A: 1.10, 0: ''}}")
    assert load_profile(path).rules == (RemapKeys(rename={"a": "no", "A": "1.10", "0": ""}),)


def test_aliases():
    path = write("p.yaml", "rules:\n  - concat_qkv: &o {optional: yes}\n  - cuda_graph: *o")
    assert load_profile(path).rules == (ConcatQkv(optional=True), CudaGraph(optional=True))


@pytest.mark.parametrize("source", ["dit_fast", "dit_fast.yaml", "DIT_FAST.YML"])
def test_shipped_names(source):
    Path("dit_fast").mkdir()  # A folder of results, say, hides nothing.
    profile = load_profile(source)
    assert profile.name == "dit_fast"
    assert CudaGraph() in profile.rules


def test_the_environment_names_the_default(monkeypatch):
    assert load_profile().name == "auto"
    monkeypatch.setenv("OPTPIPE_PROFILE", "stock")
    assert load_profile().rules == ()
    monkeypatch.setenv("OPTPIPE_PROFILE", "stok")
    with pytest.raises(ProfileError, match="OPTPIPE_PROFILE: .*Did you mean 'stock'"):
        load_profile()


def test_a_local_file_wins_and_may_extend_its_namesake():
    write("dit_fast.yaml", "extends: dit_fast\ndtype: bfloat16")
    local, shipped = load_profile("dit_fast.yaml"), load_profile("dit_fast")
    assert (local.dtype, shipped.dtype) == ("bfloat16", "auto")
    assert local.rules == shipped.rules


def test_extends_merges_rules_by_name_and_tolerance_by_key():
    write(
        "a/base/parent.yaml",
        """
        dtype: float16
        model: org/name
        rules:
          - remap_keys: {rename: {a: b}}
          - concat_qkv
          - cuda_graph: {max_graphs: 4, max_loop_steps: 5}
          - fuse_kernels: {enabled: false, vae: false}
        tolerance: {min_psnr: 30, max_kl: 0.1, min_top1: 0.9}
        """,
    )
    child = """
        extends: base/parent.yaml
        model: null
        rules:
          - CUDA_GRAPH: {MAX_GRAPHS: 8}
          - concat_qkv: {enabled: false}
          - remap_keys: {rename: {c: d}}
          - fuse_kernels
        tolerance: {min_psnr: 45, min_top1: null}
        """
    profile = load_profile(write("a/child.yaml", child))
    assert profile.rules == (
        RemapKeys(rename={"c": "d"}),
        CudaGraph(max_graphs=8, max_loop_steps=5),
        FuseKernels(vae=False),
    )
    assert profile.tolerance == Tolerance(min_psnr=45, max_kl=0.1)
    assert (profile.dtype, profile.model) == ("float16", None)


def test_a_model_is_found_beside_the_file_that_names_it():
    weights = write("base/weights.pt", "")
    write("base/parent.yaml", "model: weights.pt")
    write("weights.pt", "")
    child = write("child.yaml", "extends: base/parent.yaml")
    assert load_profile(child).model == str(weights.resolve())
    assert load_profile(write("hub.yaml", "model: Org/Name")).model == "Org/Name"


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_resolved_profile_is_json_that_loads_back(name):
    profile = load_profile({"extends": name, "tolerance": {"min_psnr": 40}})
    assert profile.name == "custom"
    assert load_profile(profile) is profile
    assert load_profile(profile.to_dict()) == profile
    assert load_profile(write("custom.json", json.dumps(profile.to_dict()))) == profile


def test_tolerance_defaults_fill_only_what_is_unstated():
    assert Tolerance().for_dtype("float32") == Tolerance(60, 0.001)
    assert Tolerance(min_psnr=0).for_dtype("float16") == Tolerance(0, 0.03)
    assert Tolerance(max_relative_error=0, max_kl=1).for_dtype("bfloat16") == Tolerance(25, 0, 1)
    with pytest.raises(InputError, match="float16"):
        Tolerance().for_dtype("flaot16")


def test_a_rules_own_options_are_listed_first():
    own, *common = rule_options(FuseKernels)
    assert own == RuleOption("vae", "bool", True, "Rewrite the VAE's decoder too.")
    assert [option.name for option in common] == ["optional", "enabled"]


def test_validation_imports_no_torch():
    script = """
import sys
from optpipe.profile import load_profile, rule_options, shipped_profiles
from optpipe.rules.registry import BUILT_IN
for name in shipped_profiles():
    load_profile(name)
for rule in BUILT_IN.values():
    rule_options(rule)
load_profile({"extends": "dit_fast", "rules": [{"remap_keys": {"rename": {"a": "b"}}}]})
print(sorted({"torch", "diffusers", "transformers", "triton"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"
