"""Rules and graph passes, from their docstrings and options."""

import json
from collections.abc import Collection, Iterator

from optpipe.profile import rule_options
from optpipe.rules import Rule
from optpipe.rules.registry import BUILT_IN
from optpipe.transforms.compile.passes import INDUCTOR_PASSES, OWN_PASSES

from .markdown import code, doc, table

INTRODUCTION = """\
`optpipe rules NAME` prints the same text. Rules run by phase, in whatever order a profile lists
them, and a rule's prerequisites are added for it. Fidelity is `exact` (the same bits), `rounding`
(the same maths in another order) or `lossy`. A site is a place in the model that a rule rewrites.
Every rule takes these options:"""


def page() -> Iterator[str]:
    yield from ("# Rules", INTRODUCTION, _options(Rule))
    common = {option.name for option in rule_options(Rule)}
    for name, rule in BUILT_IN.items():
        facts = f"Phase: {rule.phase.name.lower()}. Fidelity: {rule.fidelity}."
        facts += "".join(f" Needs `{need}`." for need in rule.needs)
        yield from (f"## `{name}`", facts, doc(rule), _options(rule, common))
    yield "## Graph passes"
    yield "`delete_passes` takes these names. optpipe's passes run first, in this order."
    ours = [[code(name), "optpipe", summary] for name, summary in OWN_PASSES.items()]
    theirs = [[code(name), "Inductor", each.summary] for name, each in INDUCTOR_PASSES.items()]
    yield table(["Pass", "From", "What it does"], ours + theirs)


def _options(rule: type[Rule], leave_out: Collection[str] = ()) -> str:
    options = [option for option in rule_options(rule) if option.name not in leave_out]
    rows = ([code(o.name), code(json.dumps(o.default)), o.description] for o in options)
    return table(["Option", "Default", "Meaning"], rows)
