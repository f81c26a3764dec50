"""Whether the user's code may run between a call's steps, and so change a weight."""

from collections.abc import Iterable, Iterator
from typing import Any

from optpipe.runtime.override import Override
from optpipe.runtime.target import denoisers_in
from optpipe.runtime.watch import home_of

_LIBRARIES = "diffusers.", "accelerate.", "optpipe."


def runs_users_code(pipeline: Any, stock_class: type, arguments: Iterable[object]) -> bool:
    scheduler = getattr(pipeline, "scheduler", None)
    if not all(kind.__module__.startswith("diffusers.") for kind in (stock_class, type(scheduler))):
        return True
    is_modular = stock_class.__module__.startswith("diffusers.modular_pipelines.")
    if is_modular and not _has_stock_blocks(vars(pipeline).get("_blocks")):
        return True
    if any(map(callable, arguments)) or _any_is_users(filter(callable, vars(scheduler).values())):
        return True
    networks = (part for part in vars(pipeline).values() if hasattr(type(part), "named_modules"))
    hooked = {network for network in networks if _any_is_users(_around(network))}
    return bool(hooked) and not hooked.isdisjoint(denoisers_in(pipeline).values())


def _has_stock_blocks(block: Any) -> bool:
    """Of a modular pipeline, whose loop may run blocks of the user's between steps."""
    is_stock = type(block).__module__.startswith("diffusers.")
    return is_stock and all(map(_has_stock_blocks, vars(block).get("sub_blocks", {}).values()))


def _around(network: Any) -> Iterator[object]:
    """What runs round a whole network's pass, and so leaves it on the fast path."""
    attributes = vars(network)
    yield from (*network._forward_pre_hooks.values(), *network._forward_hooks.values())
    yield from getattr(attributes.get("_diffusers_hook"), "hooks", {}).values()
    forward = attributes.get("forward")
    if not isinstance(forward, Override | None):
        yield forward


def _any_is_users(code: Iterable[Any]) -> bool:
    functions = (getattr(each, "func", each) for each in code)  # Libraries install partials.
    return not all((home_of(f) or type(f).__module__).startswith(_LIBRARIES) for f in functions)
