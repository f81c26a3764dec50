"""`optpipe bench`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Annotated

import typer
from typer import Option

from optpipe.cli import terminal
from optpipe.cli.flags import OutFlag
from optpipe.cli.guard import guarded
from optpipe.cli.request_flags import with_request_flags
from optpipe.errors import InputError, OptpipeError
from optpipe.loading import is_language_model
from optpipe.loading.exports import open_export
from optpipe.loading.sources import find
from optpipe.measure.rounds import MIN_ROUNDS
from optpipe.profile import load_profile
from optpipe.runs.request import Request

TABLE_FILE = "table.md"


@with_request_flags
def bench(
    make_request: Callable[[], Request],
    profile: Annotated[
        list[str] | None,
        Option(metavar="NAME|FILE", help="One a row. By default auto, and turbo or llm_int8."),
    ] = None,
    no_compile: Annotated[
        bool, Option("--no-compile", help="Leave out torch.compile, which takes minutes.")
    ] = False,
    repeats: Annotated[int, Option(metavar="N", help="Timed calls of each row.")] = MIN_ROUNDS,
    out: OutFlag = None,
) -> None:
    """Print a model's speed and quality beside stock and torch.compile, as Markdown to post."""
    with guarded():
        from optpipe.atomic import write_atomically
        from optpipe.report.markdown import bench_page
        from optpipe.runs.folder import RUNS, check_destination
        from optpipe.runs.kinds import kind_for
        from optpipe.tune.command import command_to_share, request_flags
        from optpipe.tune.lineup import run_lineup

        asked = replace(make_request(), repeats=repeats)
        profiles = {name: load_profile(name) for name in profile or _usual_profiles(asked.model)}
        if len(sources := {asked.source(each) for each in profiles.values()}) > 1:
            raise InputError("The profiles are for different models. Name one with --model.")
        kind_for(asked, *sources)
        check_destination(out)
        folder = out or RUNS / f"bench-{datetime.now():%Y%m%d-%H%M%S-%f}"
        request = replace(asked, against=None if no_compile else "compile")
        lineup = run_lineup(request, profiles, folder, terminal.progress)

        named = [word for name in profile or () for word in ("--profile", name)]
        words = ["bench", *request_flags(asked), *named, *["--no-compile"] * no_compile]
        page = bench_page(lineup, command_to_share(words))
        terminal.stream_to(sys.stdout)(page)
        write_atomically(folder / TABLE_FILE, page.encode())
        terminal.progress(f"Saved {TABLE_FILE} and the runs in {terminal.short_path(folder)}")
    raise typer.Exit(OptpipeError.exit_status if lineup.unmeasured else 0)


def _usual_profiles(model: str | None) -> list[str]:
    """A lossless one and a lossy one, or an export's own."""
    source = find(model or "demo")
    if open_export(source):
        return [source.name]
    return ["auto", "llm_int8" if is_language_model(source) else "turbo"]
