"""The keyword for a key-value cache: `past_key_values`, or `cache` from transformers 5.24 on."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

CACHE_KEYWORDS = NEW, OLD = "cache", "past_key_values"


@cache
def cache_keyword() -> str:
    """The one that the installed transformers uses in its arguments and its outputs."""
    from transformers import GenerationMixin

    signature = inspect.signature(GenerationMixin.prepare_inputs_for_generation)
    return NEW if NEW in signature.parameters else OLD


def cache_among(arguments: Mapping[str, Any]) -> Any:
    """The cache of a call, or None. Releases with the new keyword still take the old one."""
    return arguments.get(cache_keyword(), arguments.get(OLD))
