"""Supported models, from the families' declarations and the tables that the tests run."""

from collections.abc import Iterator
from importlib import import_module

from optpipe.families.declaration import Family
from optpipe.families.registry import BUILT_IN, MODULES, RANDOM
from optpipe.runtime.tiers import TIERS
from tests import matrix
from tests.support import causal_types, zoo

from .markdown import code, doc, table


def page() -> Iterator[str]:
    yield "# Supported models"
    yield "`optpipe inspect MODEL` shows the tier of each network in your model."
    yield table(["Tier", "Meaning"], ([code(tier), meaning] for tier, meaning in TIERS.items()))
    yield from _fused()
    yield from _generic()
    yield from _random()


def _fused() -> Iterator[str]:
    yield "## Fused"
    rows = []
    for module in (import_module(f"optpipe.families.{name}") for name in MODULES):
        families = [each for each in vars(module).values() if isinstance(each, Family)]
        if classes := [name for each in families if each.fused for name in each.classes]:
            rows.append([doc(module).partition("\n\n")[0], code(*map(_bare, classes))])
    yield table(["Models", "Classes"], rows)
    yield (
        "A language model is fused if a check shows that its blocks compute what optpipe's do. "
        "A setting can fail that check, such as a clamp on q, k and v. `make sweep` compares a "
        "small model of each of these types of transformers with stock:"
    )
    yield code(*causal_types.FUSED) + "."
    yield "Each cell below is a test against stock, on a small model with random weights."
    cells = (
        [row, *(matrix.cell(row, family) for family in matrix.FAMILIES)] for row in matrix.ROWS
    )
    yield table(["Rule", *matrix.FAMILIES], cells)


def _generic() -> Iterator[str]:
    yield "## Generic"
    yield (
        "Any other transformer denoiser, yours too. `make sweep` traces a small model of each of "
        "these classes of diffusers, and compares it with stock at three sizes:"
    )
    fused = {name for family in BUILT_IN if family.fused for name in family.classes}
    yield code(*sorted(zoo.ZOO.keys() - {*fused, *zoo.NOT_GENERIC, *zoo.SLOW})) + "."
    yield f"The blocks of these stay uncompiled: {code(*zoo.NOT_GENERIC)}."
    yield f"These take minutes to trace, so the sweep leaves them out: {code(*zoo.SLOW)}."


def _random() -> Iterator[str]:
    yield "## Random models"
    yield "These have real architectures and [seeded weights](loading.md#random-models)."
    rows = (
        [
            code(RANDOM + name),
            code(_bare(preset.pipeline or family.classes[0])),
            str(preset.depth or ""),
        ]
        for family in BUILT_IN
        for name, preset in family.presets.items()
    )
    yield table(["Model", "Class", "Most `--layers`"], rows)


def _bare(name: str) -> str:
    return name.rpartition(":")[2]
