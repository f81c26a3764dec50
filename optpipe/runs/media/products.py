"""What a pipeline's class makes, told before its weights are fetched."""

import dataclasses
import inspect
import re
from typing import Any

from optpipe.errors import InputError
from optpipe.runs.arguments import RATES
from optpipe.runs.media.inputs import parameters

SAVED = "frames", "images", "image"
"""The fields of a result that a run can keep."""
DEFAULT_FPS = 16
_SEVERAL_PICTURES = {"frame_size": "3-D models", "layers": "layers of images"}
"""By an argument of the call. These come as `images` too."""


def result_fields(kind: type) -> list[str]:
    """Of the output class that its call names. Empty if it only passes on another's result."""
    call = inspect.unwrap(kind.__call__)
    named = map(call.__globals__.get, call.__code__.co_names) if inspect.isfunction(call) else ()
    for found in named:
        if dataclasses.is_dataclass(found) and getattr(found, "__name__", "").endswith("Output"):
            return [field.name for field in dataclasses.fields(found)]
    return []


def makes_video(kind: type) -> bool:
    return "frames" in result_fields(kind)


def check_can_keep(kind: type) -> None:
    accepted, fields = parameters(kind), result_fields(kind)
    made = [what for name, what in _SEVERAL_PICTURES.items() if name in accepted]
    made += [f"`{name}`" for name in fields[:1] if name not in SAVED]
    if made:
        raise InputError(
            f"{kind.__name__} returns {made[0]}, and a run holds only images, video or text. "
            "Use optpipe.optimize() from Python."
        )


def own_fps(kind: Any) -> int:
    """The rate that its call takes by default, or else the one in its documented example."""
    for name, parameter in parameters(kind).items():
        if name in RATES and isinstance(parameter.default, int | float):
            return round(parameter.default)
    example = re.search(r"export_to_video\(.*fps=([1-9]\d*)", kind.__call__.__doc__ or "")
    return int(example[1]) if example else DEFAULT_FPS
