from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.target import Target


@dataclass(frozen=True, kw_only=True)
class CacheSteps(Rule):
    """Skip all blocks but the first on some denoising steps. Outputs change.

    A skipped step estimates what those blocks would add from the last steps that ran them. By
    default every other step is skipped, and DiT's loop stays one graph. With a `threshold`, a step
    is skipped only if the first block's result has changed little for every image of the batch,
    which costs a wait for the GPU at each step. Nothing is kept between calls, or shared between
    the calls of classifier-free guidance (CFG). Nothing is skipped under a sampler that adds noise,
    such as an ancestral one. It applies to DiT, Large-DiT, FLUX, SD3 and PixArt pipelines.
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

    def __post_init__(self) -> None:
        if self.interval is not None and self.interval < 2:
            raise ValueError("interval must be at least 2, or no step would be skipped")
        if self.threshold is not None and not self.threshold > 0:
            raise ValueError("threshold must be above 0, or no step would be skipped")
        if self.first_steps < 1 or self.last_steps < 0:
            raise ValueError("first_steps must be at least 1, and last_steps at least 0")

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families import TRANSFORMER_DENOISERS, find_sites, why_no_steps

        for path, module, family, unsupported in find_sites(target, TRANSFORMER_DENOISERS):
            if any(rule.phase is Phase.COMPILE for rule in target.rules):
                yield Skip("compile runs the denoiser in one piece")
            elif reason := unsupported or why_no_steps(target, family):
                yield Skip(reason)
            else:
                yield Site(path, (module, family))

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.runtime.override import find_override
        from optpipe.transforms.step_cache.cache import Schedule

        interval = self.interval or (None if self.threshold else 2)
        schedule = Schedule(interval, self.threshold, self.first_steps, self.last_steps)
        target.journal.set(find_override(*site.subject), "schedule", schedule)
