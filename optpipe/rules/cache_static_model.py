from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.rules.compile import compiled_sites
from optpipe.runtime.target import Target
from optpipe.transforms.compile.store import DEFAULT_MAX_GB, Store


@dataclass(frozen=True, kw_only=True)
class CacheStaticModel(Rule):
    """Store what `compile` builds, so that a new process neither traces nor compiles.

    The key covers the architecture and its code, the rules, shapes, dtype, device and versions,
    but no weights: a fine-tune of the same shape is a hit, with its own results. A miss says which
    part changed, and a damaged entry is rebuilt. `optpipe cache` lists and removes entries.

    The first call that uses a cached graph also runs uncompiled, and the entry is rebuilt if the
    results differ by more than rounding. Processes may share the cache, `static/` under
    `OPTPIPE_CACHE_DIR`. It holds native code, so share it only with those whose programs you would
    run.
    """

    name = "cache_static_model"
    phase = Phase.COMPILE
    fidelity = Fidelity.EXACT
    needs = ("compile",)

    max_gb: float = option(DEFAULT_MAX_GB, "The cache's size; the least recently used go first.")

    def __post_init__(self) -> None:
        if self.max_gb <= 0:
            raise ValueError("max_gb must be above 0")

    def match(self, target: Target) -> Iterator[Site | Skip]:
        return compiled_sites(target)

    def rewrite(self, site: Site, target: Target) -> None:
        target.journal.set(site.subject, "store", Store(self.max_gb))
