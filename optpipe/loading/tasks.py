"""Turning a text-to-image pipeline into its image-to-image or inpainting sibling."""

import inspect
from collections.abc import Collection
from typing import Any

import diffusers

_SIBLINGS = {"mask_image": "InpaintPipeline", "image": "Img2ImgPipeline"}


def class_for(pipeline_class: Any, arguments: Collection[str]) -> Any:
    """The class that takes these arguments: a model's folder names only one of its tasks."""
    accepted = inspect.signature(pipeline_class.__call__).parameters
    stem = pipeline_class.__name__.removesuffix("Pipeline").removesuffix("Img2Img")
    for name, suffix in _SIBLINGS.items():
        if name in arguments and name not in accepted:
            return getattr(diffusers, stem + suffix, pipeline_class)
    return pipeline_class


def pipeline_for(pipe: Any, arguments: Collection[str]) -> Any:
    """Unlike `from_pipe`, this leaves the components' dtypes alone."""
    wanted = class_for(type(pipe), arguments)
    if wanted is type(pipe):
        return pipe
    known = {**pipe.config, **pipe.components}
    return wanted(
        **{name: known[name] for name in inspect.signature(wanted).parameters if name in known}
    )
