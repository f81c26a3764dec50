"""Turning a pipeline into the sibling that takes an image, a mask or a video."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import diffusers

from optpipe.errors import InputError
from optpipe.families.video import SAME_WEIGHTS

_SIBLINGS = {"mask_image": "Inpaint", "image": "Img2Img", "video": "VideoToVideo"}
_SWITCH = "boundary_ratio"
"""Where the second expert takes over."""


def class_for(pipeline_class: Any, settings: Mapping[str, Any], arguments: Collection[str]) -> Any:
    """The class that takes these arguments: a model's folder names only one of its tasks."""
    accepted, own = inspect.signature(pipeline_class.__call__).parameters, pipeline_class.__name__
    missing = [name for name in _SIBLINGS if name in arguments and name not in accepted]
    if missing == ["image"] and not {"num_frames", "frames"}.isdisjoint(accepted):
        sibling, needed = SAME_WEIGHTS.get(own, (None, None))
        if sibling and (needed is None or settings.get(needed)):
            return getattr(diffusers, sibling)
        raise InputError(
            f"This {own} cannot start from an image: its weights were trained on text alone. "
            "Name an image-to-video (I2V) model with --model, or leave out --arg image."
        )
    if not missing:
        return pipeline_class
    stem = own.removesuffix("Pipeline").removesuffix("Img2Img")
    wanted = getattr(diffusers, f"{stem}{_SIBLINGS[missing[0]]}Pipeline", pipeline_class)
    if settings.get(_SWITCH) and _SWITCH not in inspect.signature(wanted).parameters:
        raise InputError(
            f"This model has two experts, and diffusers' {wanted.__name__} would run only the "
            f"first. Name a model with one, or leave out --arg {missing[0]}."
        )
    return wanted


def pipeline_for(pipe: Any, arguments: Collection[str]) -> Any:
    """Unlike `from_pipe`, this leaves the components' dtypes alone."""
    wanted = class_for(type(pipe), pipe.config, arguments)
    if wanted is type(pipe):
        return pipe
    known = {**pipe.config, **pipe.components}
    return wanted(
        **{name: known[name] for name in inspect.signature(wanted).parameters if name in known}
    )
