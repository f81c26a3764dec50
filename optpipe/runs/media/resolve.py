"""From the flags of a run to its inputs: the defaults, and what a pipeline cannot take."""

import inspect
from collections.abc import Mapping
from typing import Any

from optpipe.errors import USE_COMPARE, InputError
from optpipe.families.registry import family_of
from optpipe.loading.sources import digest_of, find
from optpipe.runs.arguments import (
    LENGTHS,
    PROMPT,
    has_flag,
    how_to_give,
    kinds_of,
    split_arguments,
    type_arguments,
)
from optpipe.runs.media import labels as class_labels
from optpipe.runs.media import products
from optpipe.runs.media.input_images import find_files, map_files, rate_of
from optpipe.runs.media.inputs import PER_PROMPT, Inputs, Model, fill, parameters
from optpipe.runs.request import DEFAULT_STEPS, MAX_BATCH, Request

_SCALES = "guidance_scale", "cfg_scale"


def check_early(request: Request, source: str) -> tuple[Any, dict[str, Any]]:
    """The class that will be called, and the values of `--arg`. A mistake should cost no download.

    The class is None for a checkpoint file.
    """
    from optpipe.loading.skeleton import pipeline_class, pipeline_settings
    from optpipe.loading.tasks import class_for

    found = find(source)
    if not (stock := pipeline_class(found)):
        return None, {}
    called = class_for(stock, pipeline_settings(found), split_arguments(request.arguments))
    products.check_can_keep(called)
    _check_flags(request, called)
    values = resolve_arguments(request, parameters(called), called.__name__)[0]
    _check_required(called, values)
    return called, values


def _check_required(kind: type, given: Mapping[str, Any]) -> None:
    for name, parameter in list(parameters(kind).items())[1:]:  # The first is `self`.
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_named or parameter.default is not parameter.empty or name in given:
            continue
        if not has_flag(name):
            raise InputError(f"{kind.__name__} needs `{name}`. {how_to_give(parameter)}")


def resolve_inputs(request: Request, pipe: Any, model: Model) -> Inputs:
    """Fill in the defaults, and refuse what this pipeline cannot take."""
    _check_flags(request, type(pipe))
    request, accepted = request.with_defaults_of(model.original or model.source), parameters(pipe)
    if "prompt" in accepted and not request.prompts:
        raise InputError(f"{model.pipeline} needs a prompt. Add --prompt TEXT.")
    guidance = request.guidance
    if guidance is None and "guidance_scale" in accepted:
        default = accepted["guidance_scale"].default
        guidance = float(default) if isinstance(default, int | float) else None

    arguments, files = resolve_arguments(request, accepted, model.pipeline)
    batch, prompts = _rows(request, arguments)
    steps = _steps(request, arguments, accepted, model)
    video = files.get("video") and arguments["video"]
    if video:
        _check_takes_video(pipe)
    if "strength" in accepted and (video or hasattr(pipe, "unet")):  # These round the steps down.
        strength = arguments.get("strength", accepted["strength"].default)
        if isinstance(strength, float) and steps and steps * strength < 1:
            raise InputError(
                f"A strength of {strength:g} leaves none of the {steps} steps. "
                "Raise --steps or --arg strength."
            )
    labels = None
    if "class_labels" in accepted:
        chosen = [class_labels.label_id(pipe, text) for text in request.labels]
        chosen = chosen or class_labels.default_labels(pipe, model.source)
        batch = request.batch or len(chosen)
        labels = fill(chosen, batch)
        family = family_of(type(getattr(pipe, "transformer", None)))
        rows, null = class_labels.table_rows(pipe), family and family.null_label
        if guidance is not None and guidance > 1 and rows and null and rows <= null:
            raise InputError(
                f"Guidance needs the null label {null}, and this model has only {rows} "
                "labels. Use --guidance 1."
            )
    lengths = [request.frames or accepted[name].default for name in LENGTHS if name in accepted]
    is_video = products.makes_video(type(pipe))
    return Inputs(
        model=model,
        steps=steps,
        seed=request.seed,
        batch=batch,
        guidance=guidance,
        size=request.size if "height" in accepted else _fixed_size(pipe, request.size),
        labels=labels,
        label_names=class_labels.label_names(pipe, labels) if labels else None,
        prompts=prompts,
        arguments=arguments or None,
        files=files or None,
        frames=next((n for n in lengths if isinstance(n, int)), None),
        fps=request.fps or (rate_of(video) or products.own_fps(pipe) if is_video else None),
    )


def _check_takes_video(pipe: Any) -> None:
    if type(pipe).__name__ == "WanVideoToVideoPipeline" and pipe.vae.config.patch_size:
        raise InputError(
            "diffusers' WanVideoToVideoPipeline cannot use this model's VAE, which has patches. "
            "Name a Wan 2.1 model, or leave out --arg video."
        )


def resolve_arguments(
    request: Request, accepted: Mapping[str, inspect.Parameter], pipeline: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of `--arg`, and the digests of their files."""
    values = type_arguments(request.arguments, accepted, pipeline)
    images = [name for name in values if "image" in kinds_of(accepted[name])]
    values |= {name: find_files(name, values[name]) for name in images}
    return values, {name: map_files(digest_of, values[name]) for name in images}


def _rows(request: Request, arguments: Mapping[str, Any]) -> tuple[int, list[str] | None]:
    """The size of the batch, and each row's prompt."""
    each = 1 if arguments.get(PER_PROMPT) is None else arguments[PER_PROMPT]
    given = len(request.labels or request.prompts) or 1
    batch = request.batch or given * each
    if each < 1 or batch % each or not given * each <= batch <= MAX_BATCH:
        raise InputError(
            f"--arg {PER_PROMPT} must be 1 or more, and divide a --batch that holds every "
            f"prompt's images, {MAX_BATCH} at most."
        )
    for name in filter(PROMPT.fullmatch, arguments):
        texts = arguments[name]
        if isinstance(texts, list) and not (
            0 < len(texts) <= batch // each and all(isinstance(text, str) for text in texts)
        ):
            raise InputError(f"--arg {name} takes one text, or a list with one for each prompt.")
    prompts = fill(request.prompts, batch // each)
    return batch, [prompt for prompt in prompts for _ in range(each)] or None


def _steps(
    request: Request,
    arguments: Mapping[str, Any],
    accepted: Mapping[str, inspect.Parameter],
    model: Model,
) -> int | None:
    if "num_inference_steps" not in accepted:
        return None
    for name in ("timesteps", "sigmas"):
        if isinstance(schedule := arguments.get(name), list):
            if request.steps not in (None, len(schedule)):
                raise InputError(f"--arg {name} sets the steps. Leave out --steps.")
            return len(schedule)
    own = None if "class_labels" in accepted else accepted["num_inference_steps"].default
    default = own if isinstance(own, int) else DEFAULT_STEPS
    most = model.configs.get("scheduler", {}).get("num_train_timesteps")
    if most and (request.steps or 0) > most:
        raise InputError(f"--steps must be at most {most} with this model's scheduler.")
    return request.steps or min(default, most or default)


def _check_flags(request: Request, kind: type) -> None:
    accepted, pipeline = parameters(kind), kind.__name__
    if (request.frames or request.fps) and not products.makes_video(kind):
        flag = "--frames" if request.frames else "--fps"
        raise InputError(f"{flag} is for video, and {pipeline} makes images. Leave it out.")
    if accepted.keys().isdisjoint({"num_inference_steps", "prompt"}):
        raise InputError(
            f"{pipeline} takes no step count or prompt, so `optpipe run` cannot call it. "
            f"{USE_COMPARE}"
        )
    if products.makes_one_clip(kind) and (request.batch or len(request.prompts)) > 1:
        raise InputError(f"{pipeline} makes one clip a call. For more, use --inputs, not --batch.")

    def like(*words: str) -> list[str]:
        return [f"--arg {name}" for name in accepted if any(word in name for word in words)]

    for flag, given, names, others in (
        ("--label", request.labels, {"class_labels"}, ["--prompt"] * ("prompt" in accepted)),
        ("--prompt", request.prompts, {"prompt"}, ["--label"] * ("class_labels" in accepted)),
        ("--steps", request.steps, {"num_inference_steps"}, like("inference_steps", "sigmas")),
        ("--guidance", request.guidance is not None, {"guidance_scale"}, like(*_SCALES)),
        ("--frames", request.frames, set(LENGTHS), []),
        ("--batch", (request.batch or 1) > 1, {"batch_size", "class_labels", "prompt"}, []),
    ):
        if given and names.isdisjoint(accepted):
            fix = f"Use {' or '.join(others)}." if others else "Leave it out."
            raise InputError(f"{pipeline} takes no {flag}. {fix}")


def _fixed_size(pipe: Any, requested: int | list[int] | None) -> int | None:
    """The one size that a pipeline without `height` and `width` makes, where it is known."""
    denoiser = getattr(pipe, "transformer", None) or getattr(pipe, "unet", None)
    side = getattr(denoiser, "config", {}).get("sample_size")
    stages = getattr(getattr(pipe, "vae", None), "config", {}).get("block_out_channels", [0])
    native = side * 2 ** (len(stages) - 1) if isinstance(side, int) else None
    if {"image", "video"} & set(parameters(pipe)):
        native = None  # The input decides.
    if requested not in (None, native):
        makes = f"makes only images of {native} px" if native else "takes no size"
        raise InputError(f"This {type(pipe).__name__} {makes}. Leave out --size.")
    return native
