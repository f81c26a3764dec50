"""Telling a pipeline's verdict on its arguments from a failure while running."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from optpipe.errors import InputError, first_line
from optpipe.runs.media.inputs import parameters

_IMAGES = "image", "mask_image", "control_image"


@contextmanager
def refusals_explained(pipe: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """diffusers raises a verdict in several ways, but inside a network only as a ValueError."""
    if arguments.get("ip_adapter_image") is not None and not getattr(pipe, "image_encoder", None):
        raise InputError(
            "--arg ip_adapter_image needs an IP-Adapter, and this pipeline has none. "
            "Load one in Python, and use optpipe.optimize()."
        )
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        in_network = any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in frames)
        by_diffusers = frames[-1].f_globals.get("__name__", "").startswith("diffusers.")
        if not by_diffusers or (in_network and not isinstance(error, ValueError)):
            raise
        reason = first_line(error)[:300].rstrip(".")
        advice = _advice(pipe, arguments, reason)
        raise InputError(f"{type(pipe).__name__} refuses this call: {reason}. {advice}") from error


def _advice(pipe: Any, arguments: dict[str, Any], reason: str) -> str:
    if "BFloat16" in reason:
        return "Use --dtype float16 or float32."
    if missing := [name for name in _IMAGES if name in parameters(pipe) and name not in arguments]:
        return f"It may need {' and '.join(f'--arg {name}=FILE' for name in missing)}."
    return "Check --size and --arg."
