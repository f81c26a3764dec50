"""`optpipe run`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from optpipe import settings
from optpipe.cli import terminal
from optpipe.cli.flags import (
    SOURCES,
    DeviceFlag,
    DtypeFlag,
    HeadsFlag,
    JsonFlag,
    VaeFlag,
    group,
    model_flag,
)
from optpipe.cli.guard import guarded
from optpipe.cli.static import dumping_graphs
from optpipe.profile import load_profile
from optpipe.runs.request import Request, parse_size

_input, _timing, _image, _text = map(group, ("Inputs", "Benchmark", "Images", "Text"))


def run(
    profile: Annotated[
        str | None, Option(metavar="NAME|FILE", help="By default OPTPIPE_PROFILE, or else auto.")
    ] = None,
    model: Annotated[str | None, model_flag("SOURCE", SOURCES)] = None,
    heads: HeadsFlag = None,
    vae: VaeFlag = None,
    lora: Annotated[
        list[str] | None, model_flag("PATH[:SCALE]", "A LoRA's safetensors. Repeat for more.")
    ] = None,
    layers: Annotated[int | None, model_flag("N", "Fewer layers, for a random model.")] = None,
    dtype: DtypeFlag = None,
    device: DeviceFlag = None,
    prompt: Annotated[list[str] | None, _input("TEXT", "Repeat for more.")] = None,
    batch: Annotated[int | None, _input("N", "Rows; labels or prompts cycle to fill.")] = None,
    seed: Annotated[int, _input("N", "Seeds all the noise and sampling.")] = Request.seed,
    steps: Annotated[int | None, _image("N", "By default the pipeline's own; 25 for DiT.")] = None,
    label: Annotated[
        list[str] | None, _image("N|NAME", "A class, by number or name. Repeat for more.")
    ] = None,
    guidance: Annotated[float | None, _image("SCALE", "By default the pipeline's own.")] = None,
    size: Annotated[str | None, _image("N|WxH", "Pixels, such as 512 or 768x1024.")] = None,
    arg: Annotated[
        list[str] | None, _image("NAME=VALUE", "Another pipeline argument. Repeat for more.")
    ] = None,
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
            loras=tuple(lora or ()),
            layers=layers,
            dtype=dtype,
            device=device,
            steps=steps,
            seed=seed,
            labels=tuple(label or ()),
            prompts=tuple(prompt or ()),
            guidance=guidance,
            batch=batch,
            size=None if size is None else parse_size(size),
            arguments=tuple(arg or ()),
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
