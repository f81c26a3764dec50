from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip
from optpipe.runtime.target import Target


@dataclass(frozen=True, kw_only=True)
class PreallocateCache(Rule):
    """Make a language model's `generate` decode in a cache that is written in place.

    One kernel rotates q and k, stores k and v, and attends, at a cost that follows the tokens
    present. With `cuda_graph`, each step is a graph, the same one at every length. Greedy search
    and sampling take this path; beam search runs the stock way, and counts a fallback. A request
    past the model's context is refused. It applies to Llama, Mistral and Qwen2.
    """

    name = "preallocate_cache"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.ROUNDING
    needs = ("fuse_kernels",)

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.attention import llama_part
        from optpipe.families.llama import LeanLlama
        from optpipe.runtime.override import find_override

        for path, module in target.modules():
            if llama_part(module) == "ForCausalLM":
                lean = find_override(module.get_submodule("model"), LeanLlama)
                yield Site(path, (module, lean)) if lean else Skip(f"{path} has its stock blocks")

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.families.generation import FastGeneration

        generation = FastGeneration(*site.subject)
        generation.install(target.journal)
        if target.pipeline in target.models.values():
            target.journal.set(target, "generation", generation)
