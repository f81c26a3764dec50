"""Print docs/rules.md from the rules' own source: python scripts/write_rule_reference.py"""

import inspect
import json

from optpipe.profile import rule_options
from optpipe.rules import Rule
from optpipe.rules.registry import BUILT_IN

HEADER = """# Rules

<!-- Written by scripts/write_rule_reference.py from the rules' docstrings. -->

`optpipe rules NAME` prints the same text. Rules run by phase, in whatever order a profile lists
them, and a rule's prerequisites are added for it. Fidelity is `exact` (the same bits), `rounding`
(the same maths in another order) or `lossy`. Every rule takes these options:
"""


def option_table(rule: type[Rule], leave_out: set[str]) -> list[str]:
    rows = [
        f"| `{option.name}` | `{json.dumps(option.default)}` | {option.description} |"
        for option in rule_options(rule)
        if option.name not in leave_out
    ]
    return ["| Option | Default | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def main() -> None:
    lines = [HEADER, *option_table(Rule, set())]
    common = {option.name for option in rule_options(Rule)}
    for name, rule in BUILT_IN.items():
        facts = f"Phase: {rule.phase.name.lower()}. Fidelity: {rule.fidelity}."
        facts += "".join(f" Needs `{need}`." for need in rule.needs)
        lines += [f"## `{name}`", "", facts, "", inspect.getdoc(rule) or "", ""]
        lines += option_table(rule, common)
    print("\n".join(lines).rstrip())


if __name__ == "__main__":
    main()
