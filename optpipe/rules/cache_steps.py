from collections.abc import Collection, Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.rules.compile import Compile
from optpipe.runtime.override import find_override
from optpipe.runtime.target import DENOISER_NAMES, Target, denoisers_in, timestep_name

_COMPILED_WHOLE = "compile runs the denoiser in one piece"


@dataclass(frozen=True, kw_only=True)
class CacheSteps(Rule):
    """Skip all blocks but the first on some denoising steps. Outputs change.

    A skipped step estimates what those blocks would add from the last steps that ran them. By
    default every other step is skipped, and DiT's loop stays one graph. With a `threshold`, a step
    is skipped only if the first block's result has changed little for every image of the batch,
    which costs a wait for the GPU at each step. Nothing is kept between calls, or shared between
    the two calls of CFG. Nothing is skipped under a sampler that adds noise, such as an
    ancestral one. It applies to any pipeline whose denoiser is a transformer.
    """

    name = "cache_steps"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.LOSSY
    needs = ("hoist_conditioning",)

    interval: int | None = option(
        None, "Run every block at least once in this many steps: 2, or no limit with a threshold."
    )
    threshold: float | None = option(
        None, "Skip only while the first block's relative change is below this, such as 0.1."
    )
    first_steps: int = option(3, "Steps at the start that are never skipped.")
    last_steps: int = option(1, "Steps at the end that are never skipped.")
    hoist: bool = option(
        True,
        "Bring in `hoist_conditioning`. Set to false where a profile disables it and "
        "`simplify_blocks`; DiT, Large-DiT, FLUX, SD3 and PixArt then skip nothing.",
    )

    def __post_init__(self) -> None:
        if self.interval is not None and self.interval < 2:
            raise ValueError("interval must be at least 2, or no step would be skipped")
        if self.threshold is not None and not self.threshold > 0:
            raise ValueError("threshold must be above 0, or no step would be skipped")
        if self.first_steps < 1 or self.last_steps < 0:
            raise ValueError("first_steps must be at least 1, and last_steps at least 0")

    def needs_among(self, named: Collection[str]) -> tuple[str, ...]:
        fuses = any(name in named for name in ("simplify_blocks", "fuse_kernels", *self.needs))
        return self.needs if self.hoist or fuses else ()

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.sites import find_sites, why_no_steps
        from optpipe.transforms.compile.blocks import RunsBlocks

        fused = set()
        for path, module, family, unsupported in find_sites(target, self.name):
            if unsupported:
                continue
            fused.add(path)
            if not any(rule.name in self.needs for rule in target.rules):
                yield Skip(f"{path} skips steps only with hoist_conditioning")
            elif _is_compiled_whole(target, by_blocks=issubclass(family, RunsBlocks)):
                yield Skip(_COMPILED_WHOLE)
            elif reason := why_no_steps(target, family):
                yield Skip(reason)
            else:
                yield Site(path, (module, family))
        denoisers = denoisers_in(target.pipeline)
        # A second expert is of the first one's class. A ControlNet needs all of its blocks.
        main = {type(denoisers[name]) for name in denoisers.keys() & DENOISER_NAMES}
        for name, model in denoisers.items():
            if name in target.models and name not in fused and (type(model) in main or not main):
                yield from self._match_blocks(name, target)

    def _match_blocks(self, name: str, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.shared.stacks import FusedBlocks
        from optpipe.runtime.hooks import is_wrapped
        from optpipe.runtime.tiers import tier_of
        from optpipe.transforms.blocks import main_blocks

        model = target.models[name]
        bypasses_blocks = tier_of(model) == "fused" and not find_override(model, FusedBlocks)
        if is_wrapped(model):
            yield Skip(target.describe_hooks(name))
        elif bypasses_blocks or not (blocks := main_blocks(model, name)):
            return
        elif not hasattr(target.pipeline, "scheduler"):
            yield Skip("only a pipeline has steps")
        elif timestep_name(model) is None:
            yield Skip(f"{name} takes no timestep")
        elif _is_compiled_whole(target, by_blocks=True):
            yield Skip(_COMPILED_WHOLE)
        else:
            yield Site(name, blocks)

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.transforms.step_cache.cache import Schedule
        from optpipe.transforms.step_cache.denoiser import CachedSteps

        interval = self.interval or (None if self.threshold else 2)
        schedule = Schedule(interval, self.threshold, self.first_steps, self.last_steps)
        if isinstance(site.subject, list):
            CachedSteps(site.path, site.subject, schedule, target).install(target.journal)
        else:
            target.journal.set(find_override(*site.subject), "schedule", schedule)


def _is_compiled_whole(target: Target, by_blocks: bool) -> bool:
    """`by_blocks`: whether the denoiser's blocks can be compiled alone."""
    return any(isinstance(r, Compile) and not (r.blocks and by_blocks) for r in target.rules)
