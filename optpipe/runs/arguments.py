"""`--arg name=value`: further arguments of a pipeline's call, typed by its signature."""

import contextlib
import inspect
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from optpipe.errors import USE_COMPARE, InputError, ProfileError, suggest
from optpipe.profile.tree import MAX_DEPTH, Value, quote, read_dict, read_yaml, unquoted_scalar

MAX_LENGTH = 100_000
PROMPT = re.compile(r"(negative_)?prompt(_\d)?")
LENGTHS = "num_frames", "frames", "video_length"
RATES = "fps", "frame_rate"
_FLAGS = {
    "--prompt": ("prompt",),
    "--label": ("class_labels", "label"),
    "--steps": ("num_inference_steps", "steps"),
    "--guidance": ("guidance_scale", "guidance"),
    "--size": ("height", "width", "size"),
    "--frames": LENGTHS,
    "--fps": RATES,
    "--batch": ("batch_size", "batch", "num_videos_per_prompt"),
    "--seed": ("generator", "seed"),
}
_TAKEN = {
    **{name: f"Use {flag}." for flag, names in _FLAGS.items() for name in names},
    **dict.fromkeys(("output_type", "return_dict"), "A run sets it, to save the outputs."),
}
_WORDING = {
    "bool": "true or false",
    "int": "whole numbers",
    "float": "numbers",
    "str": "text",
    "dict": "a mapping, such as '{scale: 0.5}'",
}


def split_arguments(written: Iterable[str]) -> dict[str, str]:
    """Each value's text by name. This needs no pipeline."""
    texts: dict[str, str] = {}
    for item in written:
        spelling, equals, text = item.partition("=")
        name = spelling.strip().lower().replace("-", "_")
        if not equals or not name.isidentifier():
            raise InputError(f"--arg takes name=value, such as eta=0.5, not {quote(item)}.")
        if name in _TAKEN:
            raise InputError(f"--arg cannot set {name}. {_TAKEN[name]}")
        if name in texts:
            raise InputError(f"--arg {name} is given twice. For a list, write '{name}=[a, b]'.")
        if len(text) > MAX_LENGTH:
            raise InputError(f"--arg {name} is over the limit of {MAX_LENGTH:,} characters.")
        texts[name] = text
    return texts


def spell_arguments(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The flags that give these values again."""
    return tuple(f"{name}={json.dumps(v, ensure_ascii=False)}" for name, v in values.items())


def type_arguments(
    written: Iterable[str], accepted: Mapping[str, inspect.Parameter], pipeline: str
) -> dict[str, Any]:
    """Plain data, in which an image is its file's path."""
    named = [name for name, p in accepted.items() if p.kind is not p.VAR_KEYWORD and name != "self"]
    values = {}
    for name, text in split_arguments(written).items():
        if name not in named:
            free = [name for name in named if name not in _TAKEN]
            advice = suggest(name, free) if free else "It has none besides the flags."
            raise InputError(f"{pipeline} has no argument {quote(name)}. {advice}")
        kinds = kinds_of(accepted[name])
        values[name] = _fit(_parse(name, text, "str" in kinds), kinds, name)
    return values


def kinds_of(parameter: inspect.Parameter) -> set[str]:
    """The words of an annotation, which may be a string that cannot be evaluated."""
    if parameter.annotation is parameter.empty:
        return {"any"}
    outer = re.sub(r"dict\[[^]]*]", "dict", str(parameter.annotation).lower())
    words = set(re.findall(r"\w+", outer))
    if "callable" in words:
        return set()
    if words & {"image", "pipelineimageinput"} or parameter.name.endswith(("image", "video")):
        return {"image", "str", "list"}
    if parameter.annotation in (list, tuple):  # It does not say of what.
        return {*words, "any"}
    return words | ({"list"} if PROMPT.fullmatch(parameter.name) else set())


def has_flag(name: str) -> bool:
    return name in _TAKEN


def how_to_give(parameter: inspect.Parameter) -> str:
    kinds = kinds_of(parameter)
    if kinds.isdisjoint({*_WORDING, "any"}):
        return _advice(kinds)
    return f"Add --arg {parameter.name}={'FILE' if 'image' in kinds else 'VALUE'}."


def _parse(name: str, text: str, takes_text: bool) -> Value:
    bare = text.strip()
    if not takes_text and bare.startswith("(") and bare.endswith(")"):
        bare = f"[{bare[1:-1]}]"
    if bare == "None" or bare.lower() == "null":
        return Value(None, name)
    if not bare.startswith(("[", "{", '"', "'")):
        scalar = unquoted_scalar(bare)
        return Value(text if scalar is None else scalar, name, text)
    with contextlib.suppress(ValueError, RecursionError):
        return read_dict(json.loads(bare))
    with contextlib.suppress(ProfileError):
        value = read_yaml(bare, name)
        if not (takes_text and isinstance(value.data, dict)):
            return value
    if takes_text:  # Such as the prompt "[blurry], dark".
        return Value(text, name)
    raise InputError(
        f"--arg {name} cannot be read. Write a list as '[1, 2]' and a mapping as "
        f"'{{scale: 0.5}}', at most {MAX_DEPTH} deep."
    )


def _fit(value: Value, kinds: set[str], name: str) -> Any:
    data, kind = value.data, type(value.data).__name__
    if isinstance(data, list) and kinds & {"list", "tuple", "sequence", "any"}:
        return [_fit(item, kinds, name) for item in data]
    if isinstance(data, dict) and kinds & {"dict", "any"}:
        if run_on := next((key for key in data if ":" in key), None):
            raise InputError(f"--arg {name} has the key {quote(run_on)}. Put a space after ':'.")
        return {key: _fit(entry.value, {"any"}, name) for key, entry in data.items()}
    if isinstance(data, float) and not math.isfinite(data) and "str" not in kinds:
        raise InputError(f"--arg {name} must be finite, not {value.describe()}.")
    if data is None or kinds & {kind, "any"}:
        return data
    if type(data) is int and "float" in kinds and abs(data) < 2**63:
        return float(data)  # Some pipelines insist on a float.
    if type(data) is int and "bool" in kinds and data in (0, 1):
        return bool(data)
    if "str" in kinds and not isinstance(data, list | dict):
        return value.spelling or str(data)
    raise InputError(f"--arg {name} cannot be {value.describe()}. {_advice(kinds)}")


def _advice(kinds: set[str]) -> str:
    wanted = [wording for kind, wording in _WORDING.items() if kind in kinds]
    if not wanted:
        return f"It takes an object, such as a tensor or a function. {USE_COMPARE}"
    in_list = "; write a list as '[a, b]'" if kinds & {"list", "tuple"} else ""
    return f"It takes {' or '.join(wanted)}{in_list}."
