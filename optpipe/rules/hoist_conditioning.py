from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip
from optpipe.runtime.target import Target


@dataclass(frozen=True, kw_only=True)
class HoistConditioning(Rule):
    """Move work that does not depend on the latents out of the block loop and the step loop.

    Every block's shifts, scales and gates are computed for many steps at once, so their weights, a
    third of DiT's and Qwen-Image's and a quarter of FLUX's, are read once instead of at each step.
    FLUX.2, Z-Image and Wan have few such weights, and read them at each step. What follows from the
    prompt and the size is computed once a call: its projection, the tables of positions, Z-Image's
    refined prompt, and cross-attention's keys and values in PixArt, Wan and UNets. Nothing is kept
    between calls. A call with a callback, or with a pipeline class or modular blocks of your own,
    computes all this at each step.
    """

    name = "hoist_conditioning"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.ROUNDING
    needs = ("simplify_blocks",)

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.sites import find_sites, why_no_steps

        for path, module, family, unsupported in find_sites(target, self.name):
            loops = "block loop only" if why_no_steps(target, family) else "block and step loops"
            yield Skip(unsupported) if unsupported else Site(path, (module, family), loops)

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.families.sites import install_sampler
        from optpipe.runtime.override import find_override

        target.journal.set(find_override(*site.subject), "hoisted", True)
        install_sampler(target)
