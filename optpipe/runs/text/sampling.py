"""`--arg` for `generate`, and the settings of a model's generation_config that a run leaves out."""

import math
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from optpipe.errors import USE_COMPARE, InputError, abridge, suggest
from optpipe.runs.arguments import split_arguments, type_arguments
from optpipe.runs.request import Request

TOP_K = 50  # As `generate` samples by default.


class _Setting(NamedTuple):
    kind: type
    allows: Callable[[float], bool]
    limits: str


_SETTINGS = {
    "top_k": _Setting(int, lambda k: 0 <= k < 2**31, "a count of tokens, or 0 for all"),
    "top_p": _Setting(float, lambda p: 0 <= p <= 1, "from 0 to 1"),
    "min_p": _Setting(float, lambda p: 0 <= p <= 1, "from 0 to 1"),
    "repetition_penalty": _Setting(float, lambda x: 0.01 <= x <= 100, "from 0.01 to 100"),
}
_FOR_SAMPLING = "top_k", "top_p", "min_p"
_FLAGS = {
    "temperature": "--temperature",
    "do_sample": "--temperature",
    "max_new_tokens": "--max-new-tokens",
    "max_length": "--max-new-tokens",
}
_NOT_OF_THE_TEXT = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "compile_config", "transformers_version"),
    *("output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate"),
)


def generate_arguments(request: Request) -> dict[str, Any] | None:
    for name in split_arguments(request.arguments):
        if name in _FLAGS:
            raise InputError(f"--arg cannot set {name}. Use {_FLAGS[name]}.")
        if name not in _SETTINGS:
            raise InputError(
                f"--arg cannot give generate {name}. {suggest(name, _SETTINGS)} {USE_COMPARE}"
            )
        if name in _FOR_SAMPLING and not request.temperature:
            raise InputError(f"--arg {name} acts only on sampling. Add --temperature, such as 0.7.")
    accepted = {
        name: Parameter(name, Parameter.KEYWORD_ONLY, annotation=setting.kind)
        for name, setting in _SETTINGS.items()
    }
    values = type_arguments(request.arguments, accepted, "generate")
    for name, value in values.items():
        if not is_valid(name, value):
            raise InputError(f"--arg {name} must be {_SETTINGS[name].limits}, not {value}.")
    return values or None


def is_valid(name: str, value: Any) -> bool:
    setting = _SETTINGS.get(name)
    return setting is not None and type(value) in (int, setting.kind) and setting.allows(value)


def ignored_settings(
    stated: Mapping[str, Any], temperature: float, given: Mapping[str, Any]
) -> Iterator[str]:
    """A note, if `stated` would change the text in a way that no flag has overruled."""
    ignored = {
        name: value
        for name, value in stated.items()
        if not (name.startswith("_") or name in (*_NOT_OF_THE_TEXT, *_FLAGS, *given))
        and (name not in _FOR_SAMPLING or temperature or stated.get("do_sample"))
    }
    flags = [f"--arg {name}={value}" for name, value in ignored.items() if is_valid(name, value)]
    if stated.get("do_sample") and not temperature:
        its_own = stated.get("temperature", 1)
        ignored = {"do_sample": True, "temperature": its_own} | ignored
        if isinstance(its_own, int | float) and math.isfinite(its_own):
            flags.insert(0, f"--temperature {its_own:g}")
    if ignored:
        settings = abridge((f"{name}={value!s:.40}" for name, value in ignored.items()), 8)
        advice = f" For those that a run can take, add `{' '.join(flags)}`." if flags else ""
        yield f"These settings of the model's generation_config were not used: {settings}.{advice}"
