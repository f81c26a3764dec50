"""The commands and their flags. Each imports what it needs, so that --help is instant."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import optpipe
from optpipe import settings
from optpipe.cli import listings, terminal
from optpipe.cli.guard import guarded
from optpipe.cli.static import cache_app, dumping_graphs
from optpipe.profile import load_profile
from optpipe.runs.request import Request

app = typer.Typer(
    help="Rewrite a pipeline for speed from a YAML profile, and check that its outputs agree.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(cache_app, name="cache")


def _group(title: str) -> Any:
    def flag(metavar: str, description: str) -> Any:
        return Option(metavar=metavar, help=description, rich_help_panel=title)

    return flag


_model, _input, _timing = _group("Model"), _group("Inputs"), _group("Benchmark")
_image, _text = _group("Images"), _group("Text")
JsonFlag = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]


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
    pass


@app.command()
def run(
    profile: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE", help="By default OPTPIPE_PROFILE, or else dit_fast or llm_fast."
        ),
    ] = None,
    model: Annotated[
        str | None,
        _model("SOURCE", "A hub id, a folder, a checkpoint file, demo or random:NAME."),
    ] = None,
    heads: Annotated[int | None, _model("N", "Attention heads, for a bare checkpoint.")] = None,
    vae: Annotated[str | None, _model("SOURCE", "The VAE's folder or hub id.")] = None,
    layers: Annotated[int | None, _model("N", "Fewer layers, for a random Llama.")] = None,
    dtype: Annotated[str | None, _model("NAME", "auto, float32, float16 or bfloat16.")] = None,
    device: Annotated[str | None, _model("NAME", "auto, cpu, cuda or cuda:N.")] = None,
    prompt: Annotated[list[str] | None, _input("TEXT", "Repeat for more.")] = None,
    batch: Annotated[int | None, _input("N", "Rows; labels or prompts cycle to fill.")] = None,
    seed: Annotated[int, _input("N", "Seeds all the noise and sampling.")] = Request.seed,
    steps: Annotated[int | None, _image("N", "Denoising steps; 25 by default.")] = None,
    label: Annotated[
        list[str] | None, _image("N|NAME", "A class, by number or name. Repeat for more.")
    ] = None,
    guidance: Annotated[float | None, _image("SCALE", "By default the pipeline's own.")] = None,
    size: Annotated[int | None, _image("PIXELS", "The height and width.")] = None,
    max_new_tokens: Annotated[int | None, _text("N", "128 by default.")] = None,
    temperature: Annotated[float | None, _text("T", "Sample; 0, the default, is greedy.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Leave out the chat template.", rich_help_panel="Text")
    ] = False,
    prompt_tokens: Annotated[int | None, _text("N", "A prompt of random tokens.")] = None,
    benchmark: Annotated[
        bool,
        Option("--benchmark", help="Time stock and optimized.", rich_help_panel="Benchmark"),
    ] = False,
    against: Annotated[
        str | None, _timing("compile", "Time torch.compile too. Implies --benchmark.")
    ] = None,
    repeats: Annotated[int | None, _timing("N", "Timed calls of each; 10 by default.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="New or empty; by default one under runs/.")
    ] = None,
    dump_graph: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write the graphs that `compile` makes.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Generate images or text with a profile applied, and save them as a run."""
    with guarded():
        from optpipe.cli.run_view import show_run
        from optpipe.runs.folder import check_destination
        from optpipe.runs.kinds import kind_for

        settings.check_switches()
        resolved = load_profile(profile)
        request = Request(
            model=model,
            heads=heads,
            vae=vae,
            layers=layers,
            dtype=dtype,
            device=device,
            steps=steps,
            seed=seed,
            labels=tuple(label or ()),
            prompts=tuple(prompt or ()),
            guidance=guidance,
            batch=batch,
            size=size,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            raw=raw,
            prompt_tokens=prompt_tokens,
            benchmark=benchmark,
            against=against,
            repeats=repeats,
        )
        check_destination(out)
        kind = kind_for(request, request.source(resolved))
        if profile is None:
            resolved = load_profile(settings.default_profile(kind.default_profile()))
        if dump_graph is not None:
            resolved = dumping_graphs(resolved, dump_graph)
        stream = None if as_json else terminal.stream_to(sys.stdout)
        source = model or resolved.model or "the bundled demo model, since no --model was named"
        terminal.progress(f"Loading {source}")
        with redirect_stdout(sys.stderr):  # Libraries print too.
            from optpipe.runs.execute import execute

            finished = execute(kind, request, resolved, out, terminal.progress, stream)
        show_run(finished, as_json)
    timed = finished.record.benchmark
    raise typer.Exit(1 if timed and timed["optimized"]["failures"] else 0)


@app.command()
def diff(
    first: Annotated[
        Path | None, Argument(metavar="A", help="A run folder; by default the latest run.")
    ] = None,
    second: Annotated[
        Path | None, Argument(metavar="B", help="A run to judge against A, by its own tolerance.")
    ] = None,
    reference: Annotated[
        str | None,
        Option(metavar="float32", help="Also show how far both are from stock in float32."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="PATH", help="For the picture: a .png file or a folder.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare a run with its stock baseline, or two runs. Exits 1 if they disagree."""
    with guarded():
        from optpipe.cli.diff_view import show_diff
        from optpipe.runs.diff import diff_runs

        settings.check_switches()
        folders = [folder for folder in (first, second) if folder is not None]
        with redirect_stdout(sys.stderr):
            result = diff_runs(folders, reference, out, terminal.progress)
        show_diff(result, as_json)
    raise typer.Exit(0 if result.passed else 1)


@app.command()
def rules(name: Annotated[str | None, Argument(help="A rule to describe in full.")] = None) -> None:
    """List the rules, or describe one."""
    with guarded():
        if name is None:
            listings.show_rules()
        else:
            listings.show_rule(name)


@app.command()
def passes() -> None:
    """List the graph passes that delete_passes can leave out."""
    with guarded():
        from optpipe.cli.passes_view import show_passes

        show_passes()


@app.command()
def profiles() -> None:
    """List the shipped profiles."""
    with guarded():
        listings.show_profiles()
