"""Telling a pipeline's verdict on its arguments from a failure while running."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from optpipe.errors import USE_COMPARE, InputError, OptpipeError, first_line
from optpipe.runs.arguments import LENGTHS
from optpipe.runs.media.inputs import parameters

_IMAGES = "image", "mask_image", "control_image"
_MISFIT = re.compile(r"shape '|The size of tensor|Sizes of tensors")


@contextmanager
def refusals_explained(pipe: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """diffusers raises a verdict in several ways, but inside a network only as a ValueError."""
    if arguments.get("ip_adapter_image") is not None and not getattr(pipe, "image_encoder", None):
        raise InputError(
            f"--arg ip_adapter_image needs an IP-Adapter, and this pipeline has none. {USE_COMPARE}"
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
    except RuntimeError as error:  # Many sizes are not checked, and fail deep in a network.
        if not (_MISFIT.match(str(error)) and (flags := _shaping_flags(arguments))):
            raise
        raise OptpipeError(
            f"{type(pipe).__name__} failed: {first_line(error)[:300].rstrip('.')}. If it does with "
            f"--profile stock too, the model cannot take this {' or '.join(flags)}."
        ) from error


def _shaping_flags(arguments: dict[str, Any]) -> list[str]:
    flags = {"height": "--size", **dict.fromkeys(LENGTHS, "--frames")}
    flags |= {name: f"--arg {name}" for name in ("image", "video")}
    return [flag for name, flag in flags.items() if name in arguments]


def _advice(pipe: Any, arguments: dict[str, Any], reason: str) -> str:
    if "BFloat16" in reason:
        return "Use --dtype float16 or float32."
    if missing := [name for name in _IMAGES if name in parameters(pipe) and name not in arguments]:
        return f"It may need {' and '.join(f'--arg {name}=FILE' for name in missing)}."
    has_length = not parameters(pipe).keys().isdisjoint(LENGTHS)
    return f"Check --size{', --frames' * has_length} and --arg."
