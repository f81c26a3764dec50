"""`optpipe explain`."""

import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import Any

from optpipe.cli import terminal
from optpipe.cli.flags import JsonFlag, OutFlag, ProfileFlag
from optpipe.cli.guard import guarded
from optpipe.cli.request_flags import RoundsFlag, with_request_flags
from optpipe.profile import load_profile
from optpipe.runs.request import Request


@with_request_flags
def explain(
    make_request: Callable[[], Request],
    profile: ProfileFlag = None,
    rounds: RoundsFlag = 9,
    out: OutFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Add a profile's rules one at a time, and show what each saves and costs.

    Each row holds all the rules up to it, so a rule's worth depends on those before it. Errors are
    the worst row's. `(noise)` marks what the rounds cannot tell from no change, and `(fails)` what
    `diff` would fail. The stock model must fit on the device.
    """
    with guarded():
        from optpipe.measure.rounds import check_rounds
        from optpipe.runs.folder import RUNS, check_destination
        from optpipe.runs.kinds import kind_for
        from optpipe.runs.record import json_safe, to_json
        from optpipe.tune import records

        resolved, request = load_profile(profile), make_request()
        check_rounds(rounds)
        check_destination(out)
        kind = kind_for(request, request.source(resolved))
        terminal.progress(f"Loading {request.source(resolved)}")
        with redirect_stdout(sys.stderr):  # Libraries print too.
            from optpipe.tune.explain import explain

            found = explain(kind, request, resolved, rounds, terminal.progress)
        folder = out or RUNS / f"explain-{datetime.now():%Y%m%d-%H%M%S-%f}"
        records.save(found, folder)
        if as_json:
            sys.stdout.write(to_json({"folder": folder, **json_safe(found)}))
        else:
            _show(found, folder)
        if found.setup.random_weights:
            terminal.warn(records.RANDOM_WEIGHTS, stderr=as_json)


def _show(found: Any, folder: Path) -> None:
    from optpipe.tune.tables import explanation_verdict, steps_table

    terminal.say(f"\n{found.profile_name} on {found.setup}", "bold")
    terminal.say(f"{found.setup.call}\n")
    terminal.table(*steps_table(found))
    terminal.say()
    for step in found.steps:
        if step.note:
            terminal.say(f"{step.rule}: {step.note}", "dim")
    terminal.say(f"{found.method}\n", "dim")
    terminal.say(explanation_verdict(found), "bold")
    if failing := next((step for step in found.steps if step.failures), None):
        terminal.say(f"{failing.rule} breaks the tolerance: {'; '.join(failing.failures)}.", "red")
    terminal.say(f"As a page: optpipe report {shlex.quote(terminal.short_path(folder))}", "dim")
