"""What each rule did to a pipeline, or why it did not."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from optpipe.rules.base import Site, Skip
from optpipe.rules.registry import PlannedRule
from optpipe.runtime.target import network_of

NO_SITE = "no site in this model"


@dataclass(frozen=True)
class RuleReport:
    """What one rule did."""

    rule: str
    """Its name."""
    status: Literal["applied", "skipped"]
    """`applied` or `skipped`."""
    fidelity: str
    """`exact`, `rounding` or `lossy`."""
    sites: tuple[str, ...] = ()
    """The paths of what was rewritten."""
    note: str = ""
    """How the rule was used, and why it passed over anything."""

    @property
    def has_no_site(self) -> bool:
        """Whether the model has nothing that the rule looks for."""
        return self.note.endswith(NO_SITE)

    def with_note(self, note: str) -> "RuleReport":
        return replace(self, note=_join([self.note, note]))

    def __str__(self) -> str:
        count = f"{len(self.sites)} site{'' if len(self.sites) == 1 else 's'}"
        outcome = count if self.status == "applied" else self.status
        return f"{self.rule}: {outcome}" + (f" ({self.note})" if self.note else "")


class Report(tuple[RuleReport, ...]):
    """One entry for each rule, in the order applied. It can be indexed by a rule's name too."""

    tiers: dict[str, str]
    """By network: fused, generic, static or stock."""

    def __new__(cls, entries: Iterable[RuleReport], tiers: Mapping[str, str] | None = None) -> Self:
        report = super().__new__(cls, entries)
        report.tiers = dict(tiers or {})
        return report

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return {entry.rule: entry for entry in self}[key]
        return super().__getitem__(key)

    def __str__(self) -> str:
        lines = [str(entry) for entry in self if not entry.has_no_site]
        if absent := [entry.rule for entry in self if entry.has_no_site]:
            lines.append(f"{NO_SITE}: {', '.join(absent)}")
        if self.tiers:
            lines.append(f"tiers: {describe_tiers(self.tiers)}")
        return "\n".join(lines)


def describe_tiers(tiers: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {tier}" for name, tier in tiers.items())


def report_on(step: PlannedRule, matches: list[Site | Skip]) -> RuleReport:
    rule, sites = step.rule, [match for match in matches if isinstance(match, Site)]
    notes = [f"added for {step.needed_by}"] if step.needed_by else []
    notes += [site.note for site in sites]
    notes += [match.reason for match in matches if isinstance(match, Skip)]
    notes += [] if matches else [NO_SITE]
    paths = tuple(site.path for site in sites)
    status: Any = "applied" if sites else "skipped"
    return RuleReport(rule.name, status, rule.fidelity.value, paths, _join(notes))


def merge(old: RuleReport, new: RuleReport, replaced: Collection[str]) -> RuleReport:
    """One entry for a rule that was applied again, to the `replaced` networks alone."""
    kept = tuple(site for site in old.sites if network_of(site) not in replaced)
    if not kept:
        return old if new.has_no_site and not old.sites else new
    notes = old.note.split("; ") + (new.note.split("; ") if not new.has_no_site else [])
    return replace(old, sites=kept + new.sites, note=_join(notes))


def _join(notes: list[str]) -> str:
    return "; ".join(dict.fromkeys(note for note in notes if note))
