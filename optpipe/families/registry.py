"""Finding the family of a class or of a `random:` name, built in or from another package."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from weakref import WeakKeyDictionary

from optpipe.errors import InputError, first_line
from optpipe.families.declaration import Family, Preset, is_named

ENTRY_POINT_GROUP = "optpipe.families"
RANDOM = "random:"
MODULES = (
    "dit",
    "large_dit",
    "flux",
    "sd3",
    "pixart",
    "flux2",
    "z_image",
    "qwen_image",
    "sana",
    "cogview4",
    "wan",
    "unet",
    "llama",
    "qwen3",
    "vae",
)
BUILT_IN: list[Family] = [
    declared
    for module in MODULES
    for declared in vars(import_module(f"optpipe.families.{module}")).values()
    if isinstance(declared, Family)
]
_declared: WeakKeyDictionary[type, Family | None] = WeakKeyDictionary()
"""Every module is looked up, for several rules. Weak, since an optimized model's class holds it."""


def family_of(kind: type) -> Family | None:
    """Another package is imported only for a class that it names, and that has no fused forward."""
    for base in kind.__mro__:
        if base not in _declared:
            _declared[base] = _declaring(base)
        if family := _declared[base]:
            return family
    return None


def _declaring(kind: type) -> Family | None:
    family = next((family for family in BUILT_IN if is_named(kind, family.classes)), None)
    if not (family and family.fused) and (entry := _plug_ins().get(kind.__name__)):
        return theirs if is_named(kind, (theirs := _load(entry)).classes) else family
    return family


def presets() -> Iterator[tuple[str, Family, Preset]]:
    """The built-in ones come first, so that finding one imports no other package."""
    for families in (BUILT_IN, map(_load, _plug_ins().values())):
        for family in families:
            for name, preset in family.presets.items():
                yield RANDOM + name.lower(), family, preset


def find_preset(source: str) -> tuple[Family, Preset]:
    return next((family, preset) for name, family, preset in presets() if name == source)


@cache
def _plug_ins() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _load(entry: EntryPoint) -> Family:
    try:
        family = entry.load()
    except Exception as error:
        raise InputError(
            f"The family of {entry.name} cannot be imported from {entry.value}: "
            f"{first_line(error)}. Repair or uninstall its package."
        ) from error
    if not (isinstance(family, Family) and any(c.endswith(entry.name) for c in family.classes)):
        raise InputError(
            f"{entry.value} must be an optpipe.families.Family with {entry.name} among its classes."
        )
    return family
