from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.target import Target
from optpipe.transforms.keymap import KeyMap, load_preset

RECORD = "_optpipe_remapped"
"""The attribute of a denoiser in which `load` lists the keys that it changed."""


@dataclass(frozen=True, kw_only=True)
class RemapKeys(Rule):
    """Drop, rename, split and join the keys of the denoiser's checkpoint while it loads.

    Patterns are regular expressions, found anywhere in a key. A name replaces the part that
    matched, and may use the pattern's groups. The order is drop, rename, split, join, and then the
    preset. It acts in `load(source, profile=...)`, whatever INFERENCE_OPTIMIZE says, and undo
    leaves it. Keys that collide, are missing or are left over are errors.

    A pattern that matches nothing is no error, and a key that fits the model is not renamed into
    one that does not. For example: `rename: {'^module[.]': ''}`, `split: {to_kv: [to_k, to_v]}`,
    `join: {proj_out_2: [noise_head, sigma_head]}`.
    """

    name = "remap_keys"
    phase = Phase.WEIGHTS
    fidelity = Fidelity.EXACT

    preset: str | None = option(None, "Shipped patterns to run last: facebook_dit or large_dit.")
    drop: list[str] = option([], "Patterns of keys to leave out.")
    rename: dict[str, str] = option({}, "Pattern to name. Each acts on the result of the last.")
    split: dict[str, list[str]] = option({}, "Pattern to names, which get equal sets of rows.")
    join: dict[str, list[str]] = option({}, "Name to patterns, whose rows are concatenated.")

    def __post_init__(self) -> None:
        self.key_maps()  # Refuses bad patterns and unknown presets.

    def key_maps(self) -> list[KeyMap]:
        own = KeyMap(self.drop, self.rename, self.split, self.join)
        return [own] if self.preset is None else [own, load_preset(self.preset)]

    def match(self, target: Target) -> Iterator[Site | Skip]:
        sites = [
            Site(f"{name}.{change.key}", model, f"{change.action} on loading")
            for name, model in target.models.items()
            for change in getattr(model, RECORD, ())
        ]
        yield from sites
        if not sites:
            yield Skip("nothing to remap: no key was changed when this model was loaded")

    def rewrite(self, site: Site, target: Target) -> None:
        """`load` has done the work."""
