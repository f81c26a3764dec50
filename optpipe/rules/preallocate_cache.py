from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip
from optpipe.runtime.target import Target, why_only_encodes


@dataclass(frozen=True, kw_only=True)
class PreallocateCache(Rule):
    """Make a language model's `generate` decode in a cache that is written in place.

    One kernel stores each new key and value, and attends at a cost that follows the tokens
    present. A layer's cache stops growing at its sliding window. With `cuda_graph`, each step is a
    graph, the same one at every length, and a prefill of up to 256 tokens has one for each power of
    two. Greedy search and sampling take this path; beam search runs the stock way, and counts a
    fallback. It applies to any causal model of transformers whose attention can be chosen by name,
    hybrids included, and uses the blocks of `simplify_blocks` where there are any. Of models that
    take images, it applies to Gemma 3, Qwen3-VL and Qwen3.5.
    """

    name = "preallocate_cache"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.ROUNDING

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.runtime.hooks import is_wrapped
        from optpipe.transforms.decode.causal import (
            generates_text,
            is_causal_model,
            why_not_our_attention,
        )
        from optpipe.transforms.decode.wrappers import takes_images

        for path, module in target.modules():
            if not generates_text(module):
                continue
            if reason := why_only_encodes(path):
                yield Skip(reason)
            elif not (is_causal_model(module) or takes_images(module)):
                yield Skip(f"{type(module).__name__} is not one of transformers' causal models")
            elif is_wrapped(module):
                yield Skip(target.describe_hooks(path))
            elif reason := why_not_our_attention(module):
                yield Skip(f"{type(module).__name__} {reason}")
            else:
                yield Site(path, module)

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.families.sites import decoding_blocks
        from optpipe.transforms.decode.generation import FastGeneration

        watch = target.watch(site.path)
        generation = FastGeneration(site.subject, watch, target.monitor, decoding_blocks)
        generation.install(target.journal)
        if target.pipeline in target.models.values():
            target.journal.set(target, "generation", generation)
