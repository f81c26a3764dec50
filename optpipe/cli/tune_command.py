"""`optpipe tune`."""

import math
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from optpipe.cli import terminal
from optpipe.cli.flags import JsonFlag, group, output_flag
from optpipe.cli.guard import guarded
from optpipe.cli.request_flags import RoundsFlag, with_request_flags
from optpipe.errors import InputError
from optpipe.profile import load_profile, shipped_profiles
from optpipe.rules.registry import rule_class
from optpipe.runs.request import Request
from optpipe.tune import writing

_limit, _search = group("Limits"), group("Search")


@with_request_flags
def tune(
    make_request: Callable[[], Request],
    out: Annotated[Path, output_flag("FILE", "The new profile. It replaces no file.")] = Path(
        "best.yaml"
    ),
    min_psnr: Annotated[float | None, _limit("DB", "For images; by default only rounding.")] = None,
    max_kl: Annotated[float | None, _limit("NATS", "For text; by default only rounding.")] = None,
    max_memory: Annotated[str | None, _limit("SIZE", "Peak memory, such as 20GiB.")] = None,
    budget: Annotated[
        float | None,
        _search("SECONDS", "Ends the search. Loading and the final rounds come on top."),
    ] = None,
    profile: Annotated[
        str | None, _search("NAME|FILE", "One more candidate. Its model and remap_keys are used.")
    ] = None,
    skip: Annotated[
        list[str] | None, _search("RULE", "Leave it out; compile takes minutes. Repeatable.")
    ] = None,
    check_prompt: Annotated[
        list[str] | None, _search("TEXT", "For the check on unseen inputs. Repeat for more.")
    ] = None,
    fresh: Annotated[
        bool, Option("--fresh", help="Do not resume an earlier search.", rich_help_panel="Search")
    ] = False,
    rounds: RoundsFlag = 9,
    as_json: JsonFlag = False,
) -> None:
    """Find the fastest profile on this machine that stays within a limit on quality.

    It tries the shipped profiles, the best lossless one without each rule, schedules of
    `cache_steps`, formats and exclusions of `quantize`, `quantize_attention` on a GPU, and last the
    profiles that compile. The fastest are checked on three calls that the search never saw, and
    then timed against stock in rounds. A lossy profile wins only if it beats the best lossless one
    beyond noise. With no winner the profile has no rules; if stock is also above `--max-memory`,
    the exit status is 1.

    The schedules are calibrated first, by up to 13 calls, in which single steps are skipped.

    Candidates run in a second process, so one that crashes is only recorded as failed. Results are
    saved under runs/ at once: the same command resumes, and another limit reuses them. Memory is
    PyTorch's peak allocation, so leave room for CUDA's context.
    """
    with guarded():
        from optpipe.atomic import check_creatable
        from optpipe.measure.rounds import check_rounds
        from optpipe.runs.folder import check_destination
        from optpipe.runs.kinds import kind_for
        from optpipe.runs.record import json_safe, to_json
        from optpipe.tune import records
        from optpipe.tune.command import run_command
        from optpipe.tune.search import Goal, tune
        from optpipe.tune.tuned_profile import tuned_profile

        start, request = load_profile(profile or shipped_profiles()["stock"]), make_request()
        goal = Goal(
            min_psnr=_amount("--min-psnr", min_psnr),
            max_kl=_amount("--max-kl", max_kl),
            max_memory_bytes=None if max_memory is None else parse_bytes(max_memory),
            budget=_amount("--budget", budget),
            rounds=rounds,
            skipped_rules=tuple(rule_class(name).name for name in skip or ()),
            check_prompts=tuple(check_prompt or ()),
            fresh=fresh,
        )
        check_rounds(rounds)
        writing.check_new(out, "--out")
        check_creatable(out)
        check_destination(None)
        source = request.source(start)
        _check_goal(goal, request, kind_for(request, source), source)

        terminal.progress(f"Loading {source}")
        with redirect_stdout(sys.stderr):
            search, folder = tune(request, start, goal, terminal.progress)
        command = run_command(request, out)
        if search.winner:
            writing.write_new(out, tuned_profile(search, start, command), "--out")
        written = out if search.winner else None
        if as_json:
            about = {"folder": folder, "out": written, "command": command if written else None}
            sys.stdout.write(to_json({**about, **json_safe(search)}))
        else:
            _show(search, folder, written, command)
        if search.cut_short:
            again = "the same command with another --out" if written else "the same command"
            terminal.warn(f"The budget ended the search. To go on with it, give {again}.", as_json)
        if search.setup.random_weights:
            terminal.warn(records.RANDOM_WEIGHTS, as_json)
    raise typer.Exit(0 if written else 1)


def _amount(flag: str, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise InputError(f"{flag} must be a finite number from 0 up, not {value}.")
    return value


def parse_bytes(text: str) -> int:
    """GB is a power of ten; GiB and G are powers of two."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([kmgt])(i?b|i|)", text.strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"--max-memory cannot be {text[:60]!r}. Write a size such as 20GiB.")
    base = 1000 if found[3] == "b" else 1024
    return round(float(found[1]) * base ** ("kmgt".index(found[2]) + 1))


def _check_goal(goal: Any, request: Request, kind: Any, source: str) -> None:
    flags = {"--min-psnr": goal.min_psnr, "--max-kl": goal.max_kl}
    wrong, right = flags if kind.name == "text" else reversed(flags)
    if flags[wrong] is not None:
        raise InputError(f"{wrong} does not suit {source}, which is {kind.maker}. Use {right}.")
    if goal.check_prompts and not request.prompts:
        raise InputError("--check-prompt takes the place of --prompt in the check. Give both.")
    if set(goal.check_prompts) & set(request.prompts):
        raise InputError("A --check-prompt is also a --prompt, so the search would see it.")


def _show(search: Any, folder: Path, written: Path | None, command: str) -> None:
    from optpipe.tune.tables import bound_text, finalists_table, search_verdict

    failed = sum(trial.failure is not None for trial in search.trials)
    tried = terminal.count(len(search.trials), "candidate") + (f" ({failed} failed)" * bool(failed))
    terminal.say(f"\n{search.setup}", "bold")
    terminal.say(f"{search.setup.call}\n{tried}, for {bound_text(search)}\n")
    terminal.table(*finalists_table(search))
    terminal.say(f"\n{search.method}\n", "dim")
    terminal.say(search_verdict(search), "bold" if written else "bold red")
    if written:
        terminal.say(f"Wrote {written}. Use it with:\n  {command}")
    terminal.say(f"As a page: optpipe report {folder}", "dim")
