"""`optpipe report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from optpipe.cli import terminal
from optpipe.cli.guard import guarded


def report(
    folders: Annotated[
        list[Path] | None,
        Argument(
            metavar="RUN...", help="Folders of run, explain or tune; by default the latest run."
        ),
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="RUN", help="To compare with; by default what diff stored.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The page.")] = Path("report.html"),
) -> None:
    """Write one self-contained HTML page of timings, searches and outputs."""
    with guarded():
        from optpipe.report.page import write_report
        from optpipe.runs.folder import latest_run

        write_report(folders or [latest_run()], baseline, out)
        terminal.say(f"Wrote {out}")
