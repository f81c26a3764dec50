"""`optpipe run`."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from optpipe import settings
from optpipe.cli import terminal
from optpipe.cli.flags import (
    SOURCES,
    DeviceFlag,
    DtypeFlag,
    HeadsFlag,
    JsonFlag,
    LayersFlag,
    OutFlag,
    ProfileFlag,
    TransformerFlag,
    VaeFlag,
    VariantFlag,
    group,
    model_flag,
    output_flag,
    switch,
)
from optpipe.cli.guard import guarded
from optpipe.cli.static import dumping_graphs
from optpipe.errors import InputError
from optpipe.figures import parse_memory_size
from optpipe.loading import is_language_model
from optpipe.loading.sources import find
from optpipe.profile import Profile
from optpipe.rules.offload import Offload
from optpipe.runs.originals import profile_for
from optpipe.runs.request import Request
from optpipe.runtime import ranks

_input, _timing, _image, _text = map(group, ("Inputs", "Benchmark", "Images and video", "Text"))


def _offloading(profile: Profile, max_memory: str | None, device: str | None) -> Profile:
    """`profile`, with its `offload` rule following the flags."""
    listed = rule = next((rule for rule in profile.rules if isinstance(rule, Offload)), None)
    if max_memory is not None:
        parse_memory_size(max_memory, "--max-memory")
        rule = replace(rule or Offload(), max_memory=max_memory, optional=False)
    if rule is None:
        return profile
    if device in ("cpu", "mps"):  # Or it would take a model on the host to the GPU.
        rule = replace(rule, device=device)
    return replace(profile, rules=(*(each for each in profile.rules if each is not listed), rule))


def run(
    context: typer.Context,
    profile: ProfileFlag = None,
    model: Annotated[str | None, model_flag("SOURCE", SOURCES)] = None,
    heads: HeadsFlag = None,
    vae: VaeFlag = None,
    lora: Annotated[
        list[str] | None,
        model_flag("PATH[:SCALE]", "A LoRA's safetensors or folder. It needs peft. Repeatable."),
    ] = None,
    layers: LayersFlag = None,
    variant: VariantFlag = None,
    transformer: TransformerFlag = None,
    dtype: DtypeFlag = None,
    device: DeviceFlag = None,
    max_memory: Annotated[
        str | None, model_flag("SIZE", "GPU memory to stay within, such as 12GiB, by offloading.")
    ] = None,
    prompt: Annotated[list[str] | None, _input("TEXT", "Repeat for more.")] = None,
    inputs: Annotated[
        Path | None, _input("FILE", "Many rows: lines of text, CSV, JSON or JSON Lines.")
    ] = None,
    resume: Annotated[
        bool, switch("--resume", "Inputs", "Continue --inputs in --out, or its latest run.")
    ] = False,
    batch: Annotated[
        int | None, _input("N", "Rows a call; prompts cycle to fill. With --inputs, 8, or 1 video.")
    ] = None,
    seed: Annotated[int, _input("N", "Seeds all the noise and sampling.")] = Request.seed,
    arg: Annotated[
        list[str] | None,
        _input("NAME=VALUE", "An argument of the pipeline or of generate. Repeat for more."),
    ] = None,
    steps: Annotated[int | None, _image("N", "By default the pipeline's own; 25 for DiT.")] = None,
    label: Annotated[
        list[str] | None, _image("N|NAME", "A class, by number or name. Repeat for more.")
    ] = None,
    guidance: Annotated[
        float | None, _image("SCALE", "By default the pipeline's own; 1 turns it off.")
    ] = None,
    size: Annotated[
        str | None, _image("N|WxH", "Pixels, such as 512 or 768x1024, width first.")
    ] = None,
    frames: Annotated[
        int | None, _image("N", "A video's length, which its pipeline may round. 1 saves a PNG.")
    ] = None,
    fps: Annotated[
        int | None,
        _image("N", "Frames a second; by default the input's, the pipeline's own, or 16."),
    ] = None,
    max_new_tokens: Annotated[int | None, _text("N", "128 by default.")] = None,
    temperature: Annotated[
        float | None, _text("T", "Sample, with top_k 50; 0, the default, is greedy.")
    ] = None,
    raw: Annotated[bool, switch("--raw", "Text", "Leave out the chat template.")] = False,
    prompt_tokens: Annotated[int | None, _text("N", "A prompt of random tokens.")] = None,
    benchmark: Annotated[
        bool, switch("--benchmark", "Benchmark", "Time stock and optimized.")
    ] = False,
    against: Annotated[
        str | None, _timing("compile", "Time torch.compile too. Implies --benchmark.")
    ] = None,
    repeats: Annotated[int | None, _timing("N", "Timed calls of each; 10 by default.")] = None,
    check: Annotated[
        bool, switch("--check", "Gate", "Diff with stock, and exit 1 if the outputs differ.")
    ] = False,
    min_speedup: Annotated[
        float | None,
        group("Gate")("X", "Exit 1 if less than X times as fast as stock. Implies --benchmark."),
    ] = None,
    strict: Annotated[
        bool, switch("--strict", "Gate", "Exit 1 if a call falls back to a slower path.")
    ] = False,
    out: OutFlag = None,
    dump_graph: Annotated[
        Path | None, output_flag("FOLDER", "Write the graphs that the compile rule makes.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Generate images, video or text with a profile applied, and save them as a run.

    The model is the profile's, or else `demo`. The call's time includes compiling and capturing, so
    judge speed with `--benchmark`. A pipeline for sound or 3-D, or one that needs a tensor, is
    refused: optimize it from Python. Video needs the `video` extra, and is saved without sound.

    `--arg` takes the type that the pipeline declares: `eta=0.5`, `clip_skip=null`,
    `negative_prompt=blurry`, `'sigmas=[1, 0.6]'` or `'cross_attention_kwargs={scale: 0.5}'`. Images
    and videos are local files:

    - `image=cat.png` selects image-to-image, gives an editing model its reference, or starts a
      video. `mask_image` selects inpainting, and `video=clip.mp4` video-to-video.
    - `'image=[cat.png, hat.png]'` gives several. For `control_image`, the model must be a
      ControlNet pipeline.

    `sigmas` and `timesteps` take the place of `--steps`, and `num_images_per_prompt` multiplies the
    rows.

    A language model gets a left-padded batch, in its chat template. Of its generation_config.json
    only the stop tokens are used; `--arg` takes `top_p`, `top_k`, `min_p` and `repetition_penalty`.
    """
    with guarded():
        from optpipe.cli.run_view import show_gate, show_json, show_run
        from optpipe.runs import all_ranks
        from optpipe.runs.gate import judge_gate
        from optpipe.runs.start import start

        settings.check_switches()
        resolved = profile_for(profile, model)
        request = Request.from_flags(context.params)
        if max_memory is not None and is_language_model(find(request.source(resolved))):
            raise InputError(
                "--max-memory offloads pipelines, and this is a language model. "
                "Quantize it with --profile llm_int8 or llm_int4."
            )
        resolved = _offloading(resolved, max_memory, request.device)
        if dump_graph is not None:
            resolved = dumping_graphs(resolved, dump_graph)
        speaks, is_gated = all_ranks.is_first(), request.is_gated
        progress = terminal.progress if speaks else lambda text: None
        stream = terminal.stream_to(sys.stdout) if speaks and not as_json else None
        with redirect_stdout(sys.stderr):  # Libraries print too.
            finished = start(request, resolved, inputs, resume, out, progress, stream)
        if finished is None:
            ranks.leave()
            return
        if speaks and not as_json:
            show_run(finished, suggest_diff=not check)
        elif check:
            progress(f"Saved {finished.folder}")
        with redirect_stdout(sys.stderr):
            gate = judge_gate(finished, request, progress)
        if speaks and as_json:
            show_json(finished, gate if is_gated else None)
        elif speaks and is_gated:
            show_gate(gate, finished)
        ranks.leave()
    # If another rank failed first, torchrun would stop this one before it had printed.
    raise typer.Exit(1 if speaks and not gate.passed else 0)
