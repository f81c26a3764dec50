"""What a pipeline's class makes, told before its weights are fetched."""

import dataclasses
import inspect
import re
from typing import Any

import numpy as np

from optpipe.errors import USE_COMPARE, InputError
from optpipe.families.video import FPS_BY_SETTING
from optpipe.runs.arguments import LENGTHS, RATES
from optpipe.runs.media.inputs import parameters

DEFAULT_FPS = 16
_SAVED = "frames", "video", "images", "image"
"""The fields of a result that a run can keep."""


def result_fields(kind: type) -> list[str]:
    """Of the output class that its call names. Empty if it only passes on another's result."""
    call = inspect.unwrap(kind.__call__)
    named = map(call.__globals__.get, call.__code__.co_names) if inspect.isfunction(call) else ()
    for found in named:
        if dataclasses.is_dataclass(found) and getattr(found, "__name__", "").endswith("Output"):
            return [field.name for field in dataclasses.fields(found)]
    return []


def makes_video(kind: type) -> bool:
    return "frames" in result_fields(kind) or makes_one_clip(kind)


def makes_one_clip(kind: type) -> bool:
    """Its result is a clip, with no axis for the batch."""
    has_length = not parameters(kind).keys().isdisjoint(LENGTHS)
    return has_length and "frames" not in result_fields(kind)


def makes_layers(kind: type) -> bool:
    return "layers" in parameters(kind)


def rows_of(kind: type, result: Any) -> list[np.ndarray]:
    """Each is an image or a clip, with the channels last."""
    made = next((getattr(result, name) for name in _SAVED if hasattr(result, name)), ())
    if makes_one_clip(kind):
        return [np.asarray(made)]
    return [np.concatenate(row) if makes_layers(kind) else np.asarray(row) for row in made]


def check_can_keep(kind: type) -> None:
    made = ["3-D models"] if "frame_size" in parameters(kind) else []  # They come as `images`.
    made += [f"`{name}`" for name in result_fields(kind)[:1] if name not in _SAVED]
    if made:
        raise InputError(
            f"{kind.__name__} returns {made[0]}, and a run holds only images, video or text. "
            f"{USE_COMPARE}"
        )


def own_fps(pipe: Any) -> int:
    """The rate that its call takes by default, or else the one in its documented example."""
    for setting, fps in FPS_BY_SETTING.items():
        if pipe.config.get(setting):
            return fps
    for name, parameter in parameters(pipe).items():
        if name in RATES and isinstance(parameter.default, int | float):
            return round(parameter.default)
    example = re.search(r"export_to_video\(.*fps=([1-9]\d*)", pipe.__call__.__doc__ or "")
    return int(example[1]) if example else DEFAULT_FPS
