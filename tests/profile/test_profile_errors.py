"""Profiles that are refused: each error gives the place, the cause and the fix."""

import contextlib
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from optpipe.errors import ProfileError
from optpipe.profile import load_profile
from optpipe.profile.parser import MAX_EXTENDS
from optpipe.profile.tree import MAX_SIZE

ALIAS_BOMB = "- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
REFUSED = [
    ("dtype: auto\nrulez: []", 2, "Did you mean 'rules'?"),
    ("rules:\n  - concat_qkv\n  - cuda_grph", 3, "Did you mean 'cuda_graph'?"),
    ("rules:\n  - cuda_graph:\n      max_graph: 4", 3, "Did you mean 'max_graphs'?"),
    ("tolerance:\n  psnr: 4", 2, "Did you mean 'min_psnr'?"),
    ("\ndtype: flaot16", 2, "Did you mean 'float16'?"),
    ("\nextends: dit_fats", 2, "Did you mean 'dit_fast'?"),
    ("rules:\n  - cuda_graph: {max_graphs: true}", 2, "a whole number, not 'true'"),
    ("rules:\n  - cuda_graph: {max_graphs: 4.5}", 2, "a whole number, not '4.5'"),
    ("rules:\n  - cuda_graph: {max_graphs: '4'}", 2, "a whole number, not the text '4'"),
    ("rules:\n  - cuda_graph: {optional: 1}", 2, "true or false"),
    ("rules:\n  - cuda_graph: false", 2, "enabled"),
    ("rules:\n  - remap_keys:\n      rename:\n        a:", 4, "write ''"),
    ("rules: concat_qkv", 1, "must be a list"),
    ("rules:\n  - [concat_qkv]", 2, "a name, or a name with options"),
    ("model: ''", 1, "model is empty"),
    ("tolerance: {min_psnr: .nan}", 1, "finite number"),
    ("tolerance: {min_psnr: NaN}", 1, "finite number"),
    ("tolerance: {min_psnr: 1e999}", 1, "finite number"),
    ("tolerance: {min_psnr: on}", 1, "finite number"),
    ("tolerance: {min_psnr: 1" + "0" * 400 + "}", 1, "finite number"),
    ("tolerance:\n  min_psnr: 1\n  min_top1: 95", 3, "from 0 to 1"),
    ("tolerance:\n  max_kl: -1", 2, "must not be negative"),
    ("rules:\n  - cuda_graph:\n      optional: true\n      max_graphs: 1", 4, "at least 2"),
    ("dtype: auto\ndtype: float16", 2, "already given at bad.yaml:1"),
    ("dtype: auto\nDTYPE: float16", 2, "already given at bad.yaml:1"),
    ("rules:\n  - remap_keys:\n      rename:\n        a: b\n        a: c", 5, "already given"),
    ("rules:\n  - concat_qkv\n  - Concat_QKV: {}", 3, "already listed at bad.yaml:2"),
    ("rules:\n  - cuda_graph:\n    max_graphs: 4", 3, "indent it further"),
    ("rules:\n- cuda_graph:\noptional: true", 3, "under a rule's name"),
    ("tolerance:\nmin_psnr: 40", 2, "under `tolerance:`"),
    ("rules:\n  - cuda_graph\n      max_graphs: 4", 3, "colon after its name"),
    ("rules:\n  - simplify_blocks: {enabled: no}\n  - fuse_kernels", 3, "which is disabled"),
    ("new_key: 1\nversion: 2", 2, "Upgrade optpipe"),
    ("version: 0", 1, "Write `version: 1`"),
    ("extends: bad.yaml", 1, "loop: bad.yaml -> bad.yaml"),
    ("rules: []\n---\nrules: []", 2, "one document"),
    ("\nmodel: !!python/name:builtins.len ''", 2, "Remove the tag '!!python/name"),
    ("tolerance:\n  <<: {min_psnr: 1}", 2, "merge keys"),
    ("tolerance:\n  [a]: 1", 2, "A key must be text"),
    ("rules:\n\t- concat_qkv", 2, "spaces, not tabs"),
    ('model: "C:\\models"', 1, "single quotes"),
    ("rules: [concat_qkv\n\n", 3, "from line 1"),
    ("```yaml\nrules: []\n```", 1, "Markdown fence"),
    ("# Nothing yet\n", 1, "empty"),
    ("- concat_qkv", 1, "`key: value` pairs"),
    ("rules: " + "[" * 5000, 1, "more than 16 deep"),
    ("rules: &self [*self]", 1, "contain themselves"),
    ("\ndescription: a\0", 2, "U+0000"),
    ("\ndescription: 眠っている狐".encode("shift_jis"), 2, "Save it as UTF-8"),
    ('rules: ["\\e[2J"]', 1, "'\\x1b[2J'"),
]


def refusal(source):
    with pytest.raises(ProfileError) as caught:
        load_profile(source)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.fixture
def bad(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("bad.yaml")


@pytest.mark.parametrize(("content", "line", "advice"), REFUSED, ids=[row[2] for row in REFUSED])
def test_file_line_and_advice(bad, content, line, advice):
    bad.write_bytes(content if isinstance(content, bytes) else content.encode())
    message = refusal(bad)
    assert message.startswith(f"bad.yaml:{line}: ")
    assert advice in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ALIAS_BOMB, "expands to more than"),
        (f"- &long {'x' * 10_000}\n" + "- *long\n" * 100, "expands to more than"),
        ("#" * (MAX_SIZE + 1), "over 256 KiB"),
        ('model: "\\UFFFFFFFF"', "escape"),
    ],
    ids=["many aliases", "long aliases", "file size", "code point"],
)
def test_limits(bad, content, cause):
    bad.write_text(content)
    assert cause in refusal(bad)


def test_errors_in_a_parent_name_the_parent(bad):
    bad.write_text("rules:\n  - cuda_graph: {max_graphs: 0}")
    assert refusal({"extends": bad, "rules": ["cuda_graph"]}).startswith("bad.yaml:2: ")


def test_a_loop_through_another_folder(bad):
    Path("sub").mkdir()
    bad.write_text("extends: sub/other.yaml")
    Path("sub/other.yaml").write_text("extends: ../bad.yaml")
    assert "bad.yaml -> other.yaml -> bad.yaml" in refusal(bad)


def test_the_longest_chain(bad):
    Path("1.yaml").write_text("dtype: float16")
    for length in range(2, MAX_EXTENDS + 2):
        Path(f"{length}.yaml").write_text(f"extends: {length - 1}.yaml")
    assert load_profile(f"{MAX_EXTENDS}.yaml").dtype == "float16"
    assert "more than 16 files" in refusal(f"{MAX_EXTENDS + 1}.yaml")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("bad", "Did you mean 'bad.yaml'?"),
        ("elsewhere/dit_fast.yaml", "No file or shipped profile"),
        (".", "is a folder"),
        ("x" * 5000, "No file or shipped profile"),
        ("a\0b", "No file or shipped profile"),
        (["concat_qkv"], "{'rules': [...]}"),
        ({"rules": [{"cuda_graph": {"max_graphs": True}}]}, "['rules'][0]['cuda_graph']['max_g"),
        ({"Rules": ["concat_qvk"]}, "Did you mean 'concat_qkv'?"),
        ({"dtype": "auto", "DType": "auto"}, "already given"),
        ({"tolerance": {"min_psnr": float("nan")}}, "finite number"),
        ({"model": 5}, "must be text"),
        ({"rules": {"concat_qkv"}}, "cannot hold a set"),
        ({1: 2}, "Keys must be text"),
    ],
    ids=range(13),
)
def test_bad_sources(bad, source, advice):
    bad.touch()
    assert advice in refusal(source)


def test_a_dict_that_contains_itself():
    source = {}
    source["rules"] = [source]
    assert "contain themselves" in refusal(source)


quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
KEYS = st.sampled_from(["version", "description", "dtype", "rules", "tolerance", "min_psnr"])
RULES = st.sampled_from(["cuda_graph", "remap_keys", "fuse_kernels", "simplify_blocks"])
OPTIONS = st.sampled_from(["max_graphs", "rename", "enabled", "optional", "vae"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | RULES
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | RULES, inner, max_size=2),
    max_leaves=5,
)
LISTED = st.dictionaries(RULES, st.dictionaries(OPTIONS, VALUES, max_size=2), max_size=1)


@quick
@given(st.dictionaries(KEYS, VALUES, max_size=2) | st.builds(dict, rules=st.lists(LISTED)))
def test_any_dict_is_refused_or_survives_a_round_trip(source):
    try:
        profile = load_profile(source)
    except ProfileError as error:
        assert str(error).startswith("profile")
    else:
        assert load_profile(profile.to_dict()) == profile


@quick
@given(st.integers(0, 80), st.integers(0, 3), st.text("-:[]{}&*!|>'\"%#?\\\t\n\r ,a0", max_size=5))
def test_a_damaged_file_raises_only_profile_errors(tmp_path_factory, start, cut, inserted):
    text = "rules:\n  - concat_qkv\n  - cuda_graph: {max_graphs: 4}\ntolerance:\n  min_psnr: 40\n"
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(text[:start] + inserted + text[start + cut :])
    with contextlib.suppress(ProfileError):
        load_profile(path)


@quick
@given(
    graphs=st.integers(min_value=2),
    psnr=st.floats(min_value=0, allow_infinity=False),
    description=st.text(max_size=8).map(str.strip).filter(lambda text: text.lower() != "null"),
    flow=st.booleans(),
)
def test_what_pyyaml_writes_is_read_back(tmp_path_factory, graphs, psnr, description, flow):
    source = {
        "description": description,
        "rules": [{"cuda_graph": {"max_graphs": graphs}}],
        "tolerance": {"min_psnr": psnr},
    }
    path = tmp_path_factory.getbasetemp() / "dumped.yaml"
    path.write_text(yaml.safe_dump(source, default_flow_style=flow))
    profile = load_profile(path)
    read = profile.rules[0].max_graphs, profile.tolerance.min_psnr, profile.description
    assert read == (graphs, psnr, description)
