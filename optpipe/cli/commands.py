"""The commands and their flags. Each imports what it needs, so that --help is instant."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import optpipe
from optpipe import settings
from optpipe.cli import listings, terminal
from optpipe.cli.bench_command import bench
from optpipe.cli.explain_command import explain
from optpipe.cli.export_command import export
from optpipe.cli.flags import JsonFlag, output_flag
from optpipe.cli.guard import guarded
from optpipe.cli.help import Command, Group
from optpipe.cli.inspect_command import inspect
from optpipe.cli.run_command import run
from optpipe.cli.static import cache_app
from optpipe.cli.tune_command import tune

app = typer.Typer(
    cls=Group,
    rich_markup_mode="markdown",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(cache_app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.say(f"optpipe {optpipe.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Rewrite a pipeline for speed from a YAML profile, and check that its outputs agree.

    Results go to standard output; progress and errors go to standard error. The exit status is 0 if
    all is well, 1 if outputs differ or a gate is missed, 2 for bad input, 3 for a failure while
    running, and 130 or 143 after Ctrl-C or SIGTERM. It reads these environment variables:

    - `INFERENCE_OPTIMIZE`: `false`, `0`, `off` or `no` leaves the model stock, in Python too.
    - `INFERENCE_OPTIMIZE_TRITON`: the same values swap the Triton kernels for PyTorch's operators.
    - `OPTPIPE_PROFILE`: the default profile.
    - `OPTPIPE_CACHE_DIR`: holds compiled graphs, each GPU's choice of kernels, and which run is the
      latest. By default it is `optpipe` in `XDG_CACHE_HOME` or `~/.cache`.
    - `OPTPIPE_DEBUG`: `1` prints an error's traceback.
    """


app.command(cls=Command)(run)
app.command(cls=Command)(bench)
app.command(cls=Command)(inspect)
app.command(cls=Command)(explain)
app.command(cls=Command)(tune)
app.command(cls=Command)(export)


@app.command(cls=Command)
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
    """Write one self-contained HTML page of timings, searches and outputs.

    It takes up to 32 folders, and loads no model. Images get a slider and a difference map, a video
    plays beside its baseline, and texts are marked from where they part. A run shows its worst 12
    rows at most. The page uses no network, and its paths lose their folders.
    """
    with guarded():
        from optpipe.report.page import write_report
        from optpipe.runs.folder import latest_run

        write_report(folders or [latest_run()], baseline, out)
        terminal.say(f"Wrote {out}")


@app.command(cls=Command)
def diff(
    first: Annotated[
        Path | None, Argument(metavar="A", help="A run folder; by default the latest run.")
    ] = None,
    second: Annotated[
        Path | None, Argument(metavar="B", help="A run to judge against A, by its own tolerance.")
    ] = None,
    reference: Annotated[
        str | None,
        Option(
            metavar="float32",
            help="Also show how far both are from stock in float32. A ratio near 1 means that the "
            "rules add no more error than the dtype does. It is not judged.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        output_flag("PATH", "A .png file or a folder, for a copy of the run's diff.png."),
    ] = None,
    blame: Annotated[
        bool, Option("--blame", help="If they disagree, find the first rule and module at fault.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare a run with its stock baseline, or two runs. Exits 1 if they disagree.

    Runs with different inputs are refused. Weights, LoRAs and input images compare by content, so
    their paths may differ. Another device is only noted. The picture shows the worst eight rows,
    with their difference amplified by the gain in its heading.

    `--blame` adds the rules one at a time, and names the first that breaks the tolerance. It then
    compares what each module returns with and without that rule. It sees only the modules that a
    fused forward still calls, and none under `compile` or `cuda_graph`.
    """
    with guarded():
        from optpipe.cli.diff_view import show_blame, show_diff
        from optpipe.runs import all_ranks
        from optpipe.runs.diff import diff_runs
        from optpipe.runs.record import json_safe, to_json

        settings.check_switches()
        folders = [folder for folder in (first, second) if folder is not None]
        with redirect_stdout(sys.stderr):
            result = diff_runs(folders, reference, out, terminal.progress)
        if all_ranks.is_first() and not as_json:
            show_diff(result)
        found = None
        if blame and not result.passed:
            with redirect_stdout(sys.stderr):  # Libraries print too.
                from optpipe.tune.blame import blame_diff

                found = blame_diff(result, terminal.progress)
        if all_ranks.is_first() and as_json:
            sys.stdout.write(to_json(json_safe(result) | ({"blame": found} if blame else {})))
        elif all_ranks.is_first() and found:
            show_blame(found)
    raise typer.Exit(0 if result.passed else 1)


@app.command(cls=Command)
def rules(name: Annotated[str | None, Argument(help="A rule to describe in full.")] = None) -> None:
    """List the rules, or describe one."""
    with guarded():
        if name is None:
            listings.show_rules()
        else:
            listings.show_rule(name)


@app.command(cls=Command)
def passes() -> None:
    """List the graph passes that delete_passes can leave out."""
    with guarded():
        listings.show_passes()


@app.command(cls=Command)
def profiles() -> None:
    """List the shipped profiles."""
    with guarded():
        listings.show_profiles()
