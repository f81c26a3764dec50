from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.rules.compile import Compile
from optpipe.runtime.override import find_override
from optpipe.runtime.target import DENOISER_NAMES, Target, denoisers_in, timestep_name

if TYPE_CHECKING:
    from optpipe.transforms.step_cache.schedule import Schedule

MAX_STEPS = 10_000
_LAYOUT_STEPS = 0.25, 0.4


@dataclass(frozen=True, kw_only=True)
class CacheSteps(Rule):
    """Skip the denoiser on some steps, and extrapolate its output. Outputs change.

    A skipped step's output lies on the line through the last two computed ones, and the next
    computed step makes up for what that line missed. By default most odd steps are skipped;
    `optpipe tune` calibrates a `schedule` for your model. Either works on any denoiser, UNets too,
    and keeps its graphs. With a `threshold`, a transformer's first block runs at every step and
    decides, by the batch's worst image, which costs a wait for the GPU.

    Nothing is kept between calls. A step's passes, such as the two of CFG, are skipped together.
    Two steps are computed after a change of expert or prompt, and after a callback edits a tensor,
    so a callback that edits at every step leaves nothing to skip. A ControlNet always runs.
    Nothing is skipped under a sampler that adds noise (ancestral, SDE, DDPM, or `eta` above 0).
    """

    name = "cache_steps"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.LOSSY
    needs = ("hoist_conditioning",)

    interval: int | None = option(
        None, "Compute at least one step in this many: 2, or no limit with either option below."
    )
    schedule: tuple[int, ...] = option(
        (),
        "How many steps each computed step serves, in order: `[1, 1, 2, 3]` computes steps 0, 1, 2 "
        "and 4 of 7, besides `first_steps` and `last_steps`. A call of another length computes the "
        "same share, spread in the same way.",
    )
    threshold: float | None = option(
        None, "Skip only while the first block's relative change is below this, such as 0.1."
    )
    first_steps: int = option(3, "Steps at the start that are never skipped.")
    last_steps: int = option(1, "Steps at the end that are never skipped.")
    protect_layout: bool = option(
        True,
        "With no `interval`, `schedule` or `threshold`, also compute every step from a quarter to "
        "two fifths of the call. An error there can turn an image into another one.",
    )
    hoist: bool = option(
        True, "Bring in `hoist_conditioning`. Set to false in a profile with no fused forward."
    )

    def __post_init__(self) -> None:
        if self.interval is not None and self.interval < 2:
            raise ValueError("interval must be at least 2, or no step would be skipped")
        if min(self.schedule, default=1) < 1 or sum(self.schedule) > MAX_STEPS:
            raise ValueError(
                "schedule lists how many steps each computed step serves: at least 1 each, and at "
                f"most {MAX_STEPS} in all"
            )
        if self.threshold is not None and not self.threshold > 0:
            raise ValueError("threshold must be above 0, or no step would be skipped")
        if self.first_steps < 1 or self.last_steps < 0:
            raise ValueError("first_steps must be at least 1, and last_steps at least 0")

    def needs_among(self, named: Collection[str]) -> tuple[str, ...]:
        fuses = any(name in named for name in ("simplify_blocks", "fuse_kernels", *self.needs))
        return self.needs if self.hoist or fuses else ()

    def as_schedule(self) -> "Schedule":
        from optpipe.transforms.step_cache.schedule import Schedule

        ends = self.first_steps, self.last_steps
        if self.interval or self.schedule or self.threshold:
            return Schedule(self.interval, self.threshold, *ends, tuple(self.schedule))
        return Schedule(2, None, *ends, protected=_LAYOUT_STEPS if self.protect_layout else None)

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.runtime.hooks import is_wrapped

        denoisers = denoisers_in(target.pipeline)
        # A second expert is of the first one's class. A ControlNet is not.
        main = {type(denoisers[name]) for name in denoisers.keys() & DENOISER_NAMES}
        for name, model in denoisers.items():
            if name not in target.models or (main and type(model) not in main):
                continue
            if timestep_name(model) is None:
                yield Skip(f"{name} takes no timestep")
            elif not hasattr(target.pipeline, "scheduler"):
                yield Skip("only a pipeline has steps")
            elif is_wrapped(model):
                yield Skip(target.describe_hooks(name))
            else:
                yield _threshold_site(name, model, target) if self.threshold else Site(name, [])

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.transforms.step_cache.blocks import make_skippable
        from optpipe.transforms.step_cache.denoiser import CachedSteps

        cached = CachedSteps(site.path, self.as_schedule(), target, by_blocks=bool(site.subject))
        cached.install(target.journal)
        make_skippable(site.subject, target.journal)
        if target.sampler:
            target.journal.set(target.sampler, "cached", cached)


def _threshold_site(name: str, model: Any, target: Target) -> Site | Skip:
    """Its subject is the blocks to stop, if the model's own forward calls them."""
    from optpipe.families.shared.blocks import DiffusionTransformer
    from optpipe.families.shared.stacks import FusedBlocks
    from optpipe.runtime.tiers import tier_of
    from optpipe.transforms.blocks import main_blocks
    from optpipe.transforms.compile.blocks import RunsBlocks

    fused = find_override(model, DiffusionTransformer)
    by_blocks = fused is None or isinstance(fused, RunsBlocks)
    if any(isinstance(r, Compile) and not (r.blocks and by_blocks) for r in target.rules):
        return Skip("compile runs the denoiser in one piece, and a threshold needs its first block")
    if fused:
        return Site(name, [])
    bypasses_blocks = tier_of(model) == "fused" and not find_override(model, FusedBlocks)
    if not bypasses_blocks and (blocks := main_blocks(model, name)):
        return Site(name, blocks)
    return Skip(f"{name} is no transformer, as a threshold needs; give an interval instead")
