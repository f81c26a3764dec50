"""Candidates as profiles, and as words."""

import hashlib
import json
from dataclasses import MISSING, fields
from typing import Any

from optpipe.profile import Profile, load_profile
from optpipe.rules import Rule
from optpipe.rules.registry import plan
from optpipe.runs.record import json_safe
from optpipe.tune.records import Candidate, Trial

STOCK = Candidate({})
_CHOOSE_SITES = {"quantize": "exclude", "fuse_kernels": "vae"}
"""Options whose whole effect shows in the sites."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(json_safe(value), sort_keys=True).encode()).hexdigest()[:16]


def stated_options(rule: Rule) -> dict[str, Any]:
    """Those that differ from the defaults."""
    options = {}
    for field in fields(rule):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.init and field.name != "optional" and getattr(rule, field.name) != default:
            options[field.name] = json_safe(getattr(rule, field.name))
    return options


def profile_of(candidate: Candidate) -> Profile:
    rules = [{name: options | {"optional": True}} for name, options in candidate.rules.items()]
    return load_profile({"rules": rules, "shapes": candidate.shapes or None})


def in_effect(profile: Profile, sites: dict[str, tuple[str, ...]]) -> tuple[str, Candidate]:
    """The rules that rewrite something, and a key that equivalent candidates share."""
    rules = {
        step.rule.name: stated_options(step.rule)
        for step in plan(profile.rules)
        if sites.get(step.rule.name) and step.rule.name != "remap_keys"
    }
    shapes = profile.to_dict().get("shapes", {}) if "compile" in rules else {}
    effects = {name: [options, sites[name]] for name, options in rules.items()}
    for name, option in _CHOOSE_SITES.items():
        if name in rules:
            effects[name][0] = rules[name] | {option: None}
    return digest([effects, shapes]), Candidate(rules, shapes)


def describe(candidate: Candidate) -> str:
    def one(name: str, options: dict[str, Any]) -> str:
        spelt = (" ".join(map(str, v)) if isinstance(v, list) else v for v in options.values())
        pairs = ", ".join(f"{key} {value}" for key, value in zip(options, spelt, strict=True))
        return f"{name} ({pairs})" if pairs else name

    return ", ".join(one(*rule) for rule in candidate.rules.items()) or "stock"


def title(trial: Trial, trials: list[Trial]) -> str:
    """A profile's name, or else how the trial differs from auto."""
    if trial.profiles:
        return " = ".join(trial.profiles)
    auto = next((other.candidate.rules for other in trials if "auto" in other.profiles), {})
    rules = trial.candidate.rules
    added = {name: options for name, options in rules.items() if auto.get(name) != options}
    dropped = [name for name in auto if name not in rules]
    if len(dropped) * 2 > len(auto) or not auto:
        return describe(trial.candidate)
    without = f" without {', '.join(dropped)}" if dropped else ""
    return f"auto{without}" + (f" + {describe(Candidate(added))}" if added else "")
