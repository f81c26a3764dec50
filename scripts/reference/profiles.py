"""The shipped profiles, and the keys that the parser takes."""

from collections.abc import Iterator
from dataclasses import asdict

from optpipe.profile import Tolerance, load_profile, shipped_profiles
from optpipe.profile.parser import KEYS
from optpipe.runtime.shapes import Shapes

from .markdown import code, doc, field_docs, table

DTYPES = ("float32", "float16", "bfloat16")


def page() -> Iterator[str]:
    yield "# Profiles"
    yield "A profile is a YAML file or a dict that names [rules](rules.md) to apply."
    yield "[The first guide](guides/speed-up.md#write-a-profile) has an example."
    yield "## Shipped profiles"
    yield table(["Profile", "Description", "Rules", "Tolerance"], map(_shipped, shipped_profiles()))
    yield "## Keys"
    yield table(["Key", "Value"], ([code(key), meaning] for key, meaning in KEYS.items()))
    yield doc(load_profile).partition("\n\n")[2]
    yield "## Tolerance"
    yield f"{doc(Tolerance)} The defaults follow the dtype. See [Checks](checks.md)."
    limits = field_docs(Tolerance).items()
    rows = ([code(name), text, *(_default(name, d) for d in DTYPES)] for name, text in limits)
    yield table(["Limit", "Meaning", *DTYPES], rows)
    yield from ("## Shapes", doc(Shapes))
    yield table(["Axis", "Dimension"], ([code(a), text] for a, text in field_docs(Shapes).items()))


def _shipped(name: str) -> list[str]:
    profile = load_profile(shipped_profiles()[name])
    rules = code(*(rule.name for rule in profile.rules))
    limits = (f"{key}: {limit:g}" for key, limit in asdict(profile.tolerance).items() if limit)
    return [code(name), profile.description, rules, code(*limits)]


def _default(limit: str, dtype: str) -> str:
    images, logits = Tolerance().for_dtype(dtype), Tolerance().for_logits(dtype)
    value = getattr(images, limit) or getattr(logits, limit)
    return f"{value:g}" if value else "off"
