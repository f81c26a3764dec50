"""`optpipe inspect`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from optpipe import settings
from optpipe.cli import terminal
from optpipe.cli.flags import (
    SOURCES,
    DeviceFlag,
    DtypeFlag,
    HeadsFlag,
    JsonFlag,
    VaeFlag,
    VariantFlag,
)
from optpipe.cli.guard import guarded
from optpipe.errors import InputError
from optpipe.loading import resolve
from optpipe.loading.options import dtype_name
from optpipe.loading.sources import Kind, find
from optpipe.tune import writing
from optpipe.tune.starter import starter_profile

if TYPE_CHECKING:
    from optpipe.tune.survey import Finding, Survey


def inspect(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help=f"{SOURCES} By default demo.")
    ] = None,
    flagged: Annotated[
        str | None, Option("--model", metavar="SOURCE", help="The same as MODEL.")
    ] = None,
    heads: HeadsFlag = None,
    vae: VaeFlag = None,
    variant: VariantFlag = None,
    dtype: DtypeFlag = None,
    device: DeviceFlag = None,
    write: Annotated[
        Path | None, Option(metavar="FILE", help="Save a commented profile to start from.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a model is and which rules would match, without loading its weights.

    A hub id downloads only its configs; a checkpoint file has none, and is loaded. Rules are judged
    for `--device`, which this machine must have.
    """
    with guarded():
        settings.check_switches()
        named = [name for name in (model, flagged) if name is not None] or ["demo"]
        if len(named) > 1:
            raise InputError("Name the model once: as MODEL, or with --model.")
        model = named[0]
        if write is not None:
            writing.check_new(write, "--write")
        if vae is not None and find(model).kind is not Kind.FILE:
            raise InputError("inspect takes --vae only for a checkpoint file. Leave it out.")
        with redirect_stdout(sys.stderr):  # Libraries print too.
            source, options = resolve(
                model, dtype=dtype, device=device, heads=heads, vae=vae, variant=variant
            )
            from optpipe.runs.record import to_json
            from optpipe.tune.survey import survey

            found = survey(model, source, options)
        if write is not None:
            text = starter_profile(found, dtype_name(dtype or "auto"))
            writing.write_new(write, text, "--write")
        if as_json:
            sys.stdout.write(to_json(found))
        else:
            _show(found)
        if write is not None:
            terminal.progress(f"Wrote {write}. Use it with `optpipe run --profile`.")


def _show(survey: Survey) -> None:
    weights = " (random weights)" if survey.random_weights else ""
    size = _count(survey.parameters)
    terminal.say(f"{survey.model}{weights}: {survey.type}, {size} parameters\n", "bold")
    terminal.table(
        ["component", "class", "parameters", "family", "tier"],
        (
            [c.name, c.type, _count(c.parameters), c.family or "", c.tier or ""]
            for c in survey.components
        ),
    )
    for in_auto, title in ((True, "The auto profile"), (False, "Other rules, each without auto")):
        found = [f for f in survey.rules if f.in_auto == in_auto and not f.has_no_site]
        terminal.say(f"\n{title}, in {survey.dtype} on {survey.device}\n", "bold")
        terminal.table(["rule", "fidelity", "result", "note"], map(_row, found))
    if absent := dict.fromkeys(finding.rule for finding in survey.rules if finding.has_no_site):
        terminal.say(f"\nNo site in this model: {', '.join(absent)}.", "dim")
        terminal.say("`optpipe rules NAME` says what a rule looks for.", "dim")


def _row(finding: Finding) -> list[str]:
    places = ", ".join(sorted({path.partition(".")[0] for path in finding.sites}))
    return [
        " ".join([finding.rule, *map(str, (finding.options or {}).values())]),
        finding.fidelity,
        f"{terminal.count(len(finding.sites), 'site')} in {places}" if places else "skipped",
        finding.note,
    ]


def _count(number: int | None) -> str:
    if number is None:
        return ""
    if number >= 10**9:
        return f"{number / 1e9:.2f}B"
    return f"{number / 1e6:.1f}M" if number >= 10**6 else f"{number:,}"
