"""The commented profile that `tune` writes."""

from typing import Any

from optpipe.profile import Profile, Tolerance
from optpipe.profile.options import rule_summary
from optpipe.rules.registry import rule_class
from optpipe.runs.kinds import KINDS
from optpipe.tune.candidates import STOCK, stated_options
from optpipe.tune.records import RANDOM_WEIGHTS, Quality, Search
from optpipe.tune.tables import search_verdict
from optpipe.tune.writing import comment, heading, inline, rule_item

MAX_COMMAND = 4000
"""Long prompts must not take the profile past its limit of size."""


def tuned_profile(search: Search, start: Profile, command: str) -> str:
    """`command` is one printable line, and is not wrapped, so that it can be copied."""
    setup, winner = search.setup, search.winner or STOCK
    summary, qualities = search_verdict(search), []
    for finalist in search.finalists:
        trial = search.trial(finalist.key)
        if trial and trial.candidate == winner and finalist.side and search.stock:
            qualities = [quality for quality in (trial.quality, finalist.unseen) if quality]
            summary = (
                f"It was {search.stock.seconds / finalist.side.seconds:.2f}x as fast as stock. The "
                f"worst row was {trial.quality} in the search, and {finalist.unseen} "
                "on unseen inputs."
            )
    if search.cut_short:
        summary += f" The budget cut the search short; candidates tried: {len(search.trials)}."
    weights = " on random weights" if setup.random_weights else ""
    keys = heading(f"Tuned{weights} for {setup.hardware['name']}", setup.model, setup.dtype)
    loading = {rule.name: stated_options(rule) for rule in start.rules if rule.name == "remap_keys"}
    rules = loading | winner.rules
    lines = [
        *comment(f"Found by `optpipe tune` for {setup}, with {setup.call}."),
        *comment(f"{summary} Tune again for another machine, size or number of steps."),
        *(["# It was tuned for:", f"#   {command}"] if len(command) <= MAX_COMMAND else []),
        *comment(RANDOM_WEIGHTS if setup.random_weights else ""),
        keys + ("rules:" if rules else "rules: []"),
    ]
    for name, options in rules.items():
        lines += comment(rule_summary(rule_class(name)), "  ")
        lines.append(f"  {rule_item(name, options)}")
    if winner.shapes:
        lines.append(f"shapes: {inline(winner.shapes)}")
    lines += comment("The first limit is the search's. The second allows twice the worst it saw.")
    lines.append(f"tolerance: {inline(_tolerance(search, qualities))}")
    return "\n".join(lines) + "\n"


def _tolerance(search: Search, qualities: list[Quality]) -> dict[str, Any]:
    """`diff` also judges latents, or the likeliest token, and by default allows only rounding."""
    rounding = KINDS[search.setup.kind].tolerance(Tolerance(), search.setup.dtype)
    if search.setup.kind == "text":
        misses = max((1 - q.top1 for q in qualities if q.top1 is not None), default=0)
        least = min(rounding.min_top1 or 0, round(max(0, 1 - 2 * misses), 3))
        return {"max_kl": search.bound.max_kl, "min_top1": least}
    worst = max((quality.latent_error or 0 for quality in qualities), default=0)
    most = max(rounding.max_relative_error or 0, float(f"{2 * worst:.2g}"))
    return {"min_psnr": search.bound.min_psnr, "max_relative_error": most}
