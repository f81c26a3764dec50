from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from optpipe.errors import ProfileError, abridge
from optpipe.families.registry import family_of
from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.rules.compile import Compile
from optpipe.rules.cuda_graph import CudaGraph
from optpipe.runtime.target import Target, denoisers_in, network_of

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class QuantizeAttention(Rule):
    """Run long self-attention in fp8, in a transformer denoiser. Outputs change.

    Each attention is compared with 16 bits on its first input, and stays in 16 bits if it misses
    `min_cosine`, or if this GPU is faster so. Masked, causal, short and cross-attention are left as
    they are, and so are heads wider than 128. It is skipped for a fused DiT or Large-DiT, under
    `parallel`, and where `compile` takes more than a block. It needs a GPU with compute capability
    8.9 or newer. A CPU rounds in the same way, which shows the quality but is slower than stock.
    """

    name = "quantize_attention"
    phase = Phase.QUANTIZE
    fidelity = Fidelity.LOSSY

    min_tokens: int = option(2048, "Shorter attention stays in 16 bits.")
    min_cosine: float | None = option(
        0.995, "The least cosine similarity with 16 bits on a first input; null checks nothing."
    )
    first_steps: int = option(0, "Steps at the start of a pipeline's call that stay in 16 bits.")
    exclude: list[str] = option(
        [], "Regular expressions for blocks to keep in 16 bits, sought in their paths."
    )

    def __post_init__(self) -> None:
        if self.min_tokens < 1 or self.first_steps < 0:
            raise ValueError("min_tokens must be at least 1, and first_steps at least 0")
        if self.min_cosine is not None and not 0 < self.min_cosine < 1:
            raise ValueError("min_cosine must be between 0 and 1, or null")
        for pattern in self.exclude:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"exclude has '{pattern}', which is invalid: {error}") from None

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.runtime.hooks import is_wrapped
        from optpipe.runtime.placement import execution_device

        denoisers = denoisers_in(target.pipeline)
        networks = {name: _blocks_of(model, name) for name, model in denoisers.items()}
        self._check_patterns([path for blocks in networks.values() for path in blocks])
        for name, blocks in networks.items():
            if name not in target.models:
                continue
            if is_wrapped(denoisers[name]):
                yield Skip(target.describe_hooks(name))
            elif blocks and (reason := self._why_not(name, target)):
                yield Skip(reason)
            elif blocks:
                on_cpu = execution_device(denoisers[name]).type == "cpu"
                note = "emulated on a CPU, which is slower" if on_cpu else ""
                wanted = [path for path in blocks if not self._is_excluded(path)]
                yield from (Site(path, blocks[path], note) for path in wanted)
                if excluded := len(blocks) - len(wanted):
                    yield Skip(f"{excluded} of {name}'s blocks excluded")

    def _why_not(self, name: str, target: Target) -> str | None:
        from optpipe.families.shared.attention import AttentionLayers
        from optpipe.families.shared.fused import FusedForward
        from optpipe.kernels.attention.fp8_attention import why_not_on
        from optpipe.runtime.compat import is_compiled_by_user
        from optpipe.runtime.override import find_override
        from optpipe.runtime.placement import execution_device

        model, rules = target.models[name], target.rules
        fused, family = find_override(model, FusedForward), family_of(type(model))
        compiling = (
            r for r in rules if isinstance(r, Compile) and name in (r.components or [name])
        )
        has_loop = any(isinstance(rule, CudaGraph) and rule.max_loop_steps for rule in rules)
        if fused and not isinstance(fused, AttentionLayers):
            return f"the fused forward of {name} has no fp8 attention"
        if name in target.split:
            return f"parallel splits {name}"
        if any(fused or not rule.blocks for rule in compiling):
            return f"compile runs {name} in one piece"
        if any(map(is_compiled_by_user, model.modules())):
            return f"{name} is under torch.compile"
        if self.first_steps and has_loop and family and family.sampler:
            return "a graph of the whole loop has no first_steps (set max_loop_steps: 0)"
        return why_not_on(execution_device(model))

    def _check_patterns(self, paths: Collection[str]) -> None:
        for pattern in self.exclude:
            if paths and not any(_matches(pattern, path) for path in paths):
                raise ProfileError(
                    f"quantize_attention's exclude pattern '{pattern}' matches no block. "
                    f"Their paths are {abridge(paths)}."
                )

    def _is_excluded(self, path: str) -> bool:
        return any(_matches(pattern, path) for pattern in self.exclude)

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.runtime.override import find_override
        from optpipe.transforms.quantize import attention_in_blocks
        from optpipe.transforms.quantize.attention import Fp8Attention

        name = network_of(site.path)
        model = target.models[name]
        if (network := find_override(model, Fp8Attention)) is None:
            network = Fp8Attention(name, self, target)
            network.install(target.journal)
            for block in _blocks_of(model, name).values():  # The excluded share compiled code too.
                attention_in_blocks.install(block, target.journal)
        network.admit(site.path, site.subject, target.journal)


def _matches(pattern: str, path: str) -> bool:
    """With a final dot too, so that `quantize`'s pattern for a block serves here."""
    return any(re.search(pattern, spelling) for spelling in (path, f"{path}."))


def _blocks_of(model: nn.Module, name: str) -> dict[str, nn.Module]:
    from optpipe.transforms.blocks import main_blocks, transformer_blocks

    repeated = (block for kind in transformer_blocks(model, name) for _, block in kind.blocks)
    blocks = {*repeated, *main_blocks(model, name)}
    return {path: module for path, module in model.named_modules(prefix=name) if module in blocks}
