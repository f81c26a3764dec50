from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.target import DENOISER_NAMES, Target, denoisers_in, timestep_name


@dataclass(frozen=True, kw_only=True)
class CompileBlocks(Rule):
    """Compile each kind of block that a transformer denoiser repeats. This is the generic tier.

    The model's own forward runs, so it serves any class, yours too. One build serves every image
    size, frame count and prompt length, and any LoRA of the same shape. It is made at the first
    call, compared with the eager block on that call's inputs, and cached for later processes. A
    block that cannot be built, or that differs, runs eagerly and counts a fallback. A pipeline
    whose denoiser is fused needs no build, and gets none. A variant of FLUX.2, Z-Image, Qwen-Image
    or Wan that their fused blocks do not compute is served here.

    A denoiser is a network that takes a timestep. Its blocks are the members of its `ModuleList`s
    whose layers and shapes repeat, and that hold two linear layers or more. One more build follows
    the first LoRA, another dtype or attention processor, and a change between one row and several,
    or between a mask and none. A LoRA whose ranks differ between blocks takes one for each set of
    ranks, and runs uncompiled if those are `max_builds` or more.
    """

    name = "compile_blocks"
    phase = Phase.COMPILE
    fidelity = Fidelity.ROUNDING

    cpu: bool = option(False, "Compile on a CPU too, which needs a C++ compiler and gains little.")
    max_builds: int = option(8, "Builds for each kind of block; other calls run uncompiled.")
    dump_graph: str | None = option(None, "A folder for each graph and its generated code.")

    def __post_init__(self) -> None:
        if self.max_builds < 1:
            raise ValueError("max_builds must be at least 1")

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.shared.stacks import FusedBlocks
        from optpipe.families.sites import find_sites
        from optpipe.kernels.dispatch import why_no_triton
        from optpipe.runtime.compat import is_compiled_by_user
        from optpipe.runtime.hooks import is_wrapped
        from optpipe.runtime.placement import execution_device
        from optpipe.runtime.tiers import tier_of
        from optpipe.transforms.blocks import transformer_blocks

        if any(rule.name == "simplify_blocks" for rule in target.rules):
            with_family = {
                path
                for path, _, fused, unsupported in find_sites(target, "simplify_blocks")
                if not (unsupported and issubclass(fused, FusedBlocks))
            }
            if not with_family.isdisjoint(DENOISER_NAMES) or "model" in with_family:
                return
        for name, model in denoisers_in(target.pipeline).items():
            if name not in target.models or tier_of(model) != "stock":
                continue
            if timestep_name(model) and is_wrapped(model):
                yield Skip(target.describe_hooks(name))
                continue
            if not (kinds := transformer_blocks(model, name)):
                continue
            device = execution_device(model)
            if any(map(is_compiled_by_user, model.modules())):
                yield Skip(f"{name} is under torch.compile already")
            elif odd := next(filter(None, (kind.foreign_weight() for kind in kinds)), None):
                yield Skip(f"{name} has weights that are not plain tensors ({odd})")
            elif device.type == "cpu" and not self.cpu:
                yield Skip("a CPU gains little (set cpu: true)")
            elif device.type != "cpu" and (reason := why_no_triton(device)):
                yield Skip(reason)
            else:
                yield Site(name, (model, kinds), f"{name} repeats {', '.join(map(str, kinds))}")

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.transforms.compile.blocks import install_blocks
        from optpipe.transforms.compile.generic import GenericBlock
        from optpipe.transforms.compile.store import Store

        model, kinds = site.subject
        for block in install_blocks(model, kinds, target, self, GenericBlock):
            block.store = Store()
