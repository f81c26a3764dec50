from collections.abc import Collection, Iterator
from dataclasses import dataclass

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.rules.compile import compiled_sites
from optpipe.runtime.target import Target
from optpipe.transforms.compile.passes import check_names


@dataclass(frozen=True, kw_only=True)
class DeletePasses(Rule):
    """Leave graph passes out of `compile` and `compile_blocks`: optpipe's own, or Inductor's.

    Write `delete_passes: [fold_constants, remove_noop_ops]`. `optpipe passes` prints the names,
    and any other name is refused. `TORCHINDUCTOR_DISABLED_PASSES`, if set, overrides the list that
    Inductor is given.
    """

    name = "delete_passes"
    phase = Phase.COMPILE
    fidelity = Fidelity.ROUNDING
    needs = ("compile",)
    shorthand = "passes"

    passes: list[str] = option([], "The names of the passes to leave out.")

    def __post_init__(self) -> None:
        check_names(self.passes)

    def needs_among(self, named: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in ("compile", "compile_blocks") if name in named) or self.needs

    def match(self, target: Target) -> Iterator[Site | Skip]:
        return compiled_sites(target, ", ".join(check_names(self.passes)) or "no pass is named")

    def rewrite(self, site: Site, target: Target) -> None:
        target.journal.set(site.subject, "deleted_passes", check_names(self.passes))
