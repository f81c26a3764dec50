"""Lending `run`'s flags for the model and its inputs to other commands."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from typer import Option

from optpipe import settings
from optpipe.cli.run_command import run
from optpipe.errors import InputError
from optpipe.runs.request import Request
from optpipe.runtime import ranks

_FLAGS = (
    *("model", "heads", "vae", "lora", "layers", "variant", "transformer", "dtype", "device"),
    *("prompt", "batch", "seed", "steps", "label", "guidance", "size", "frames", "fps", "arg"),
    *("max_new_tokens", "temperature", "raw", "prompt_tokens"),
)

RoundsFlag = Annotated[
    int, Option(metavar="N", help="Turns in which each side is timed; 6 at least.")
]


def with_request_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command's first argument makes the request, so that it can guard against bad flags."""

    def wrapper(**flags: Any) -> None:
        command(partial(_request, {name: flags.pop(name) for name in _FLAGS}), **flags)

    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [*own, *(inspect.signature(run).parameters[name] for name in _FLAGS)]
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    return wrapper


def _request(flags: dict[str, Any]) -> Request:
    settings.check_switches()
    if not settings.optimization_enabled():
        raise InputError("INFERENCE_OPTIMIZE is off, so there is nothing to measure. Unset it.")
    if ranks.world_size() > 1:
        raise InputError("Rules are measured in one process. Give this command without torchrun.")
    return Request.from_flags(flags | {"benchmark": True})
