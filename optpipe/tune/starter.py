"""The commented profile that `optpipe inspect --write` saves."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from optpipe.atomic import write_atomically
from optpipe.errors import InputError
from optpipe.profile.options import rule_summary
from optpipe.profile.resolved import FORMAT_VERSION
from optpipe.rules.registry import rule_class

if TYPE_CHECKING:
    from optpipe.tune.survey import Finding, Survey


def starter_profile(survey: Survey, dtype: str) -> str:
    keys = {
        "version": FORMAT_VERSION,
        "description": f"Lossless rules for a {survey.type}",
        "model": survey.model,
        "dtype": dtype,
    }
    # A rule that only this device skips stays in, so that the file serves on another.
    usable = [finding for finding in survey.rules if finding.fidelity and not finding.has_no_site]
    lines = [
        "# `optpipe rules NAME` shows a rule's options.",
        yaml.safe_dump(keys, sort_keys=False, width=10_000) + "rules:",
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
    comment = f"{rule_summary(rule_class(finding.rule))} On {survey.device}: {outcome}."
    legible = "".join(letter if letter.isprintable() else " " for letter in comment)
    yield ""
    yield from (f"  # {line}" for line in textwrap.wrap(legible, 92))
    options = finding.options and yaml.safe_dump(finding.options, default_flow_style=True).strip()
    item = f"- {finding.rule}: {options}" if options else f"- {finding.rule}"
    yield f"  {item}" if finding.in_auto else f"  # {item}"


def check_new(path: Path) -> None:
    try:
        taken = path.is_symlink() or path.exists()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    if taken:
        raise InputError(f"{path} exists, and is left as it is. Choose another --write.")


def write_new(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)  # Claims the name, should another process want it too.
        try:
            write_atomically(path, text.encode())
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another --write."
        ) from None
