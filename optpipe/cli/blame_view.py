"""What `diff --blame` adds to a diff."""

import sys
from contextlib import redirect_stdout
from typing import Any

from optpipe import figures
from optpipe.cli import terminal
from optpipe.cli.diff_view import show_diff
from optpipe.runs.diff import Diff
from optpipe.runs.folder import open_run
from optpipe.runs.record import json_safe, to_json


def show_diff_with_blame(diff: Diff, as_json: bool) -> None:
    if not as_json:
        show_diff(diff, as_json=False)
    found = None
    if not diff.passed:
        with redirect_stdout(sys.stderr):  # Libraries print too.
            from optpipe.tune.blame import blame

            folder = diff.many.batches[0] if diff.many else diff.optimized
            found = blame(open_run(folder), terminal.progress)
    if as_json:
        sys.stdout.write(to_json({**json_safe(diff), "blame": found}))
    elif found:
        _show(found)


def _show(blame: Any) -> None:
    if blame.rule is None:
        terminal.say(f"\nNo rule can be blamed: {blame.reason}.", "bold")
        return
    terminal.say(f"\nThe first rule that breaks the tolerance: {blame.rule}", "bold")
    terminal.say(f"  With it, {blame.reason}.")
    if blame.passed:
        terminal.say(f"  Within the tolerance before it: {', '.join(blame.passed)}.")
    departure = blame.departure
    terminal.say(f"The first module seen to depart: {departure.module}", "bold")
    if departure.call:
        error = figures.error(departure.relative_error)
        terminal.say(f"  In its call {departure.call}, by a relative error of {error}.")
    terminal.say(f"  {departure.note}")
