"""What `optpipe rules`, `profiles` and `passes` print."""

import inspect
import json

from optpipe import settings
from optpipe.cli import terminal
from optpipe.errors import OptpipeError
from optpipe.profile import RuleOption, load_profile, rule_options, shipped_profiles
from optpipe.profile.options import rule_summary
from optpipe.rules.registry import plan, rule_class, rule_names


def _rule_row(name: str) -> list[str]:
    try:
        rule = rule_class(name)
    except OptpipeError as error:  # One broken package must not hide the other rules.
        return [name, "", "", str(error)]
    return [name, rule.phase.name.lower(), rule.fidelity.value, rule_summary(rule)]


def show_rules() -> None:
    terminal.table(["rule", "phase", "fidelity", "what it does"], map(_rule_row, rule_names()))
    terminal.say("\n`optpipe rules NAME` describes a rule and its options.", "dim")


def show_rule(name: str) -> None:
    rule = rule_class(name.strip())
    terminal.say(rule.name, "bold")
    terminal.say(
        f"Phase: {rule.phase.name.lower()}. Fidelity: {rule.fidelity.value}. "
        f"Needs: {', '.join(rule.needs) or 'nothing'}."
    )
    terminal.say(f"\n{inspect.getdoc(rule) or ''}\n")
    terminal.table(["option", "type", "default", "meaning"], map(_option_row, rule_options(rule)))


def _option_row(option: RuleOption) -> list[str]:
    default = json.dumps(option.default, default=str)
    return [option.name, option.type_name, default, option.description]


def show_profiles() -> None:
    rows = []
    for name, path in shipped_profiles().items():
        profile = load_profile(path)
        rules = ", ".join(step.rule.name for step in plan(profile.rules))
        rows.append([name, profile.description, rules or "none"])
    terminal.table(["profile", "description", "rules"], rows)
    terminal.say(f"\nThe default is {settings.default_profile()}.", "dim")


def show_passes() -> None:
    from optpipe.transforms.compile.passes import INDUCTOR_PASSES, OWN_PASSES

    rows = [[name, "optpipe", summary] for name, summary in OWN_PASSES.items()]
    rows += [[name, "Inductor", entry.summary] for name, entry in INDUCTOR_PASSES.items()]
    terminal.table(["pass", "from", "what it does"], rows)
    terminal.say("\nTo leave some out, add the rule `- delete_passes: [NAME, ...]`.", "dim")
