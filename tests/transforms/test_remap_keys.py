"""The key mapper on its own, and the rule's options."""

import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optpipe.errors import InputError
from optpipe.rules.remap_keys import RemapKeys
from optpipe.transforms.keymap import KeyMap, load_preset, remap

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
key_sets = st.sets(st.from_regex(r"[a-c]{1,3}(\.[a-c0-2]{1,2}){0,3}", fullmatch=True), max_size=8)


def numbered(keys, rows=2):
    return {key: torch.arange(rows * 3.0).view(rows, 3) + 100 * n for n, key in enumerate(keys)}


def apply(weights, accepted=(), **options):
    return remap(weights, RemapKeys(**options).key_maps(), set(accepted).__contains__)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@quick
@given(key_sets, st.data())
def test_a_prefix_is_added_once_however_much_was_converted_before(keys, data):
    expected = numbered(f"model.{key}" for key in sorted(keys))
    weights = {
        key if data.draw(st.booleans()) else key.removeprefix("model."): tensor
        for key, tensor in expected.items()
    }
    once = apply(weights, expected, rename={"^": "model."})
    twice = apply(once.weights, expected, rename={"^": "model."})
    assert_same(once.weights, expected)
    assert_same(twice.weights, expected)
    assert {change.key for change in once.changes} == expected.keys() - weights.keys()
    assert twice.changes == ()


@quick
@given(key_sets, st.integers(2, 4), st.integers(1, 3), st.randoms(use_true_random=False))
def test_join_undoes_split_in_any_order_of_keys(keys, count, rows, random):
    weights = numbered(sorted(keys), rows * count)
    parts = apply(weights, split={"$": [f"/{n}" for n in range(count)]}).weights
    for key, tensor in weights.items():
        assert_same(parts[f"{key}/1"], tensor[rows : 2 * rows])
    shuffled = dict(random.sample(list(parts.items()), len(parts)))
    assert_same(apply(shuffled, join={"": [f"/{n}$" for n in range(count)]}).weights, weights)


@quick
@given(key_sets)
def test_every_key_is_kept_or_reported_as_dropped(keys):
    weights = numbered(sorted(keys))
    result = apply(weights, drop=["^a"], rename={"^unmatched": "x"})
    assert_same(result.weights, {k: v for k, v in weights.items() if k[0] != "a"})
    assert set(result.changes) == {(key, "dropped") for key in keys if key[0] == "a"}
    assert weights.keys() == keys


@quick
@given(key_sets)
def test_a_lossy_rename_either_keeps_every_tensor_or_is_refused(keys):
    weights, rename = numbered(sorted(keys)), {"[bc]": "a"}
    if len({key.replace("b", "a").replace("c", "a") for key in keys}) == len(keys):
        assert len(apply(weights, rename=rename).weights) == len(keys)
    else:
        with pytest.raises(InputError, match="sends both"):
            apply(weights, rename=rename)


def test_a_catch_all_pattern_matches_once():
    assert list(apply(numbered(["a.b"]), rename={"(.*)": r"model.\1"}).weights) == ["model.a.b"]


def test_accepted_keys_can_still_be_swapped():
    weights = numbered(["q", "k"])
    result = apply(weights, weights, rename={"q": "spare", "k": "q", "spare": "k"})
    assert_same(result.weights, {"k": weights["q"], "q": weights["k"]})


def test_a_key_that_the_preset_takes_gets_no_second_prefix():
    weights = numbered(["final_layer.linear.weight", "linear.bias"])
    accepted = ["proj_out_2.weight", "proj_out_2.bias"]
    result = apply(weights, accepted, rename={"^": "final_layer."}, preset="Facebook_DiT")
    assert list(result.weights) == accepted
    assert load_preset("facebook_dit") in result.used


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"a": (2,), "m.a": (2,)}, {"rename": {r"^m\.": ""}}, "both a and m.a to a"),
        ({"ab": (2,), "a": (1,)}, {"split": {"ab": ["a", "b"]}}, "both ab and a to a"),
        ({"ab": (3, 2)}, {"split": {"ab": ["a", "b"]}}, "split ab, of shape [3, 2], into 2"),
        ({"ab": ()}, {"split": {"ab": ["a", "b"]}}, "split ab, of shape []"),
        ({"a": (2,)}, {"join": {"c": ["a", "b"]}}, "it has a, but no key for 'b'"),
        ({"a": (2, 2), "b": (2, 3)}, {"join": {"c": ["a", "b"]}}, "a + b: their shapes"),
        ({"a": (1,), "b": (1,), "c": (1,)}, {"join": {"c": ["a", "b"]}}, "both c and a + b"),
        ({"a": (1,), "A": (1,)}, {"join": {"c": ["[aA]", "b"]}}, "both a and A to part 1 of c"),
    ],
)
def test_errors_name_the_keys(shapes, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        apply({key: torch.zeros(shape) for key, shape in shapes.items()}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": ["("]}, "drop: '(' is not a regular expression"),
        ({"rename": {"a{99999999999}": ""}}, "is not a regular expression"),
        ({"rename": {"(a)": r"\2"}}, "invalid group reference 2"),
        ({"split": {"a": ["b", r"\g<x>"]}}, "unknown group name 'x'"),
        ({"join": {r"\1": ["(a)", "b"]}}, "does not fit 'b'"),
        ({"split": {"a": ["b"]}}, "two or more different names"),
        ({"join": {"a": ["b", "b"]}}, "two or more different patterns"),
        ({"preset": "facebok_dit"}, "Did you mean 'facebook_dit'?"),
        ({"preset": "../presets/facebook_dit"}, "there is no preset"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        RemapKeys(**options)


def test_a_map_that_matches_nothing_is_not_used():
    result = remap(numbered(["a"]), [KeyMap(drop=["z"], join={"y": ["w", "x"]})], bool)
    assert (list(result.weights), result.changes, result.used) == (["a"], (), [])


def test_options_and_sources_are_checked_without_torch():
    script = """
import sys, optpipe
try:
    optpipe.load("./absent.pt", profile={"rules": [{"remap_keys": {"preset": "facebook_dit"}}]})
except optpipe.OptpipeError as error:
    print("absent.pt" in str(error), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
