"""`@optpipe.inference`: the `compile` rule for a function or a method."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optpipe import settings
from optpipe.errors import InputError
from optpipe.profile import load_profile


def inference(
    function: Callable[..., Any] | None = None,
    /,
    *,
    cache_static_model: bool = False,
    cuda_graph: bool = False,
    delete_passes: Sequence[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    strict: bool = False,
) -> Any:
    """Compile a function or a method, such as a module's `forward`, when it is first called.

    The options are the rules and the profile key of the same names, and `optimize`'s `strict`.
    While `INFERENCE_OPTIMIZE` is off, the function runs as written. `function.applied()`, or
    `Class.method.applied(instance)`, has the report and the stats; it is None before any call.

    Modules and tensors that the function names, as globals or in its closure, count as its weights.
    `cuda_graph` copies each call's arguments and results, so it pays for many small kernels.
    """
    rules: list[Any] = ["compile", {"cache_static_model": {"enabled": cache_static_model}}]
    if delete_passes:
        rules.append({"delete_passes": {"passes": delete_passes}})
    if cuda_graph:
        rules.append("cuda_graph")
    profile = load_profile({"rules": rules, "shapes": shapes})

    def decorate(function: Callable[..., Any]) -> Any:
        if not inspect.isfunction(function):
            raise InputError(
                f"@optpipe.inference goes on a function or a method, not a "
                f"{type(function).__name__}. For a model, call optpipe.optimize(model, 'static')."
            )

        @functools.cache
        def compiled() -> Any:  # Made late, so that decorating imports no torch.
            from optpipe.decorator.function import StaticFunction

            return StaticFunction(function, profile, strict)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not settings.optimization_enabled():
                return function(*args, **kwargs)
            return compiled()(*args, **kwargs)

        wrapper.applied = lambda owner=None: compiled().applied(owner)  # type: ignore[attr-defined]
        return wrapper

    return decorate if function is None else decorate(function)
