"""Matching each rule of a plan against a target, and having its sites rewritten."""

from collections.abc import Callable
from dataclasses import replace

from optpipe.errors import (
    OptpipeError,
    ProfileError,
    RewriteError,
    StrictError,
    abridge,
    first_line,
)
from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip
from optpipe.rules.registry import PlannedRule
from optpipe.rules.report import RuleReport, report_on
from optpipe.runtime.changes import Changes
from optpipe.runtime.monitor import logger
from optpipe.runtime.target import DENOISER_NAMES, Target, count_shards, denoisers_in, network_of

Rewrite = Callable[[Rule, Site, Target], None]


def apply_rules(
    steps: list[PlannedRule], target: Target, rewrite: Rewrite, shared: list[Skip]
) -> list[RuleReport]:
    """`shared` are skips that every rule reports."""
    from optpipe.runtime.placement import model_hook, placing

    target.with_model_hooks = {name for name, net in target.models.items() if model_hook(net)}
    device = next(filter(None, (step.rule.execution_device(target) for step in steps)), None)
    with placing(list(target.models.values()), device):
        entries, causes = [], target.monitor.causes
        known = _foreign_code_in(target)
        for step in steps:
            entries.append(_apply_rule(step, target, rewrite, shared))
            if entries[-1].sites:
                causes |= dict.fromkeys(_foreign_code_in(target) - known, step.rule.name)
                known |= causes.keys()
        return entries


def _apply_rule(
    step: PlannedRule, target: Target, rewrite: Rewrite, shared: list[Skip]
) -> RuleReport:
    rule, place = step.rule, "while matching"
    try:
        matches = [*(_unless_split(m, rule, target) for m in rule.match(target)), *shared]
        if target.monitor.strict and not rule.optional:
            _refuse_hooks(rule, matches, target)
        for site in (match for match in matches if isinstance(match, Site)):
            place = f"at {site.path}"
            rewrite(rule, site, target)
    except OptpipeError:
        raise
    except Exception as error:
        raise RewriteError(
            f"{rule.name} failed {place}: {first_line(error)}. Every change was rolled back. "
            "Remove the rule from the profile to go on without it."
        ) from error
    return report_on(step, matches)


def _foreign_code_in(target: Target) -> set[str]:
    from optpipe.runtime.watch import foreign_code, is_from_library

    return {why for place in target.modules() for why in foreign_code(*place, is_from_library)}


def _unless_split(match: Site | Skip, rule: Rule, target: Target) -> Site | Skip:
    """No graph, static or CUDA, may hold an exchange between ranks."""
    if isinstance(match, Skip) or rule.phase is Phase.WEIGHTS:
        return match
    name = network_of(match.path)
    if name in target.split:
        is_recorded = rule.phase >= Phase.COMPILE
        return Skip(f"parallel splits {name}, and no graph spans ranks") if is_recorded else match
    if name in target.models and count_shards(target.models[name]) > 1:
        fix = "" if any(other.name == "parallel" for other in target.rules) else " (add parallel)"
        return Skip(f"{name} runs on transformers' tensor-parallel layers{fix}")
    return match


def _refuse_hooks(rule: Rule, matches: list[Site | Skip], target: Target) -> None:
    for name in denoisers_in(target.pipeline):
        if name in target.models and Skip(reason := target.describe_hooks(name)) in matches:
            raise StrictError(
                f"strict=True, and the profile requires {rule.name}, but {reason}. Go without the "
                f"hook or strict, or write `- {rule.name}: {{optional: true}}`."
            )


def check_sharing(name: str, changes: Changes, profile: str, steps: list[PlannedRule]) -> None:
    """A shared network keeps its first pipeline's rules, so it must lose no more than is asked."""
    lossy = (step.rule for step in steps if step.rule.fidelity is Fidelity.LOSSY)
    asked = {rule.name: replace(rule, optional=False) for rule in lossy}
    shared = f"{name} is shared with a pipeline that {changes.profile} optimized"
    for rule, theirs in changes.lossy_rules.items():
        is_idle = rule == "cache_steps" and rule not in asked  # It follows each call's profile.
        if asked.get(rule) != replace(theirs, optional=False) and not is_idle:
            raise ProfileError(
                f"{shared}, so it would run that profile's {rule}, which {profile} lacks or sets "
                "otherwise. Give both pipelines one profile, or undo the other first."
            )
    missing = abridge(rule for rule in asked if rule not in changes.lossy_rules)
    if missing and name in DENOISER_NAMES and profile != changes.profile:
        logger.warning("%s, so it goes without %s's %s.", shared, profile, missing)


def require_a_site(rule: Rule, entry: RuleReport, target: Target) -> None:
    if entry.has_no_site and not rule.optional:
        classes = abridge(type(model).__name__ for model in target.models.values())
        raise ProfileError(
            f"{rule.name} found no site in this model ({classes}). Remove the rule, "
            f"or write `- {rule.name}: {{optional: true}}`."
        )
