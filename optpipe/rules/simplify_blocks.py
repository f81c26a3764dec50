from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip
from optpipe.runtime.target import Target


@dataclass(frozen=True, kw_only=True)
class SimplifyBlocks(Rule):
    """Replace a network's general-purpose blocks with one fused forward.

    It drops the branches, casts, copies and module calls that this model does not need, and reads
    the same weights in place. Each block keeps its own embedder, so fine-tunes stay right. A call
    that finds hooks, a custom attention processor, gradients or autocast runs the stock pass and
    counts a fallback. It applies to DiT, Large-DiT, FLUX, SD3, PixArt, and language models whose
    blocks are shown to compute what ours do, such as Llama, Qwen3, Gemma and Mixtral.
    UNets, FLUX.2, Z-Image, Qwen-Image and Wan keep diffusers' own pass around fused blocks, as do
    the ControlNets of Z-Image and Qwen-Image. A UNet's are channels-last.
    """

    name = "simplify_blocks"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.ROUNDING

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.sites import find_sites

        for path, module, family, unsupported in find_sites(target, self.name):
            yield Skip(unsupported) if unsupported else Site(path, (module, family))

    def rewrite(self, site: Site, target: Target) -> None:
        module, family = site.subject
        family(module, target.watch(site.path), target.monitor).install(target.journal)
