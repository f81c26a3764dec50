"""The commented profile that `optpipe inspect --write` saves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from optpipe.profile.options import rule_summary
from optpipe.rules.registry import rule_class
from optpipe.tune.writing import comment, heading, rule_item

if TYPE_CHECKING:
    from optpipe.tune.survey import Finding, Survey


def starter_profile(survey: Survey, dtype: str) -> str:
    # A rule that only this device skips stays in, so that the file serves on another.
    usable = [finding for finding in survey.rules if finding.fidelity and not finding.has_no_site]
    lines = [
        "# `optpipe rules NAME` shows a rule's options.",
        heading(f"Lossless rules for a {survey.type}", survey.model, dtype) + "rules:",
        *(line for finding in usable if finding.in_auto for line in _entry(finding, survey)),
        "",
        "  # To try one of these, remove the # before its dash. Then check it with `optpipe diff`.",
        *(line for finding in usable if not finding.in_auto for line in _entry(finding, survey)),
        "",
        "# A lossy rule needs a tolerance of its own: the default allows only rounding. Such as:",
        "# tolerance: {max_kl: 0.05, min_top1: 0.9}"
        if survey.components[0].name == "model"
        else "# tolerance: {min_psnr: 20, max_relative_error: 0.45}",
    ]
    return "\n".join(lines) + "\n"


def _entry(finding: Finding, survey: Survey) -> Iterator[str]:
    outcome = str(finding).partition(": ")[2]
    summary = rule_summary(rule_class(finding.rule))
    yield ""
    yield from comment(f"{summary} On {survey.device}: {outcome}.", "  ")
    item = rule_item(finding.rule, finding.options)
    yield f"  {item}" if finding.in_auto else f"  # {item}"
