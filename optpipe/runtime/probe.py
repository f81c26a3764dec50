"""Finding out whether code can be recorded in a CUDA graph, by watching it run."""

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optpipe.errors import first_line
from optpipe.runtime.compat import (
    TorchDispatchMode,
    disable_current_modes,
    get_current_dispatch_mode,
    is_compiled_by_user,
    tree_leaves,
    version_of,
)
from optpipe.runtime.watch import is_from_known_package

_READS_ON_HOST = frozenset(
    {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select"}
    | {"_linalg_check_errors", "linalg_solve", "linalg_inv"}
)
_read: ContextVar[list[weakref.ref[Tensor]] | None] = ContextVar("probed", default=None)


class _Uncapturable(Exception):
    pass


class _Probe(TorchDispatchMode):
    """Stops at the first operation that a graph could not replay, before it has any effect."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if (read := _read.get()) is not None:
            read += map(weakref.ref, tensors)
        on_device = any(not tensor.is_cpu for tensor in tensors)
        # Attention is tagged as random for the sake of its dropout.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise _Uncapturable("draws random numbers")
        if on_device and (name in _READS_ON_HOST or _counts_a_mask(name, args)):
            raise _Uncapturable("waits for values from the GPU")
        sides = {tensor.is_cpu for tensor in tensors if tensor.ndim > 0 or name == "copy_"}
        if name in ("_to_copy", "to"):
            targets = [leaf for leaf in (*args, kwargs.get("device")) if type(leaf) is torch.device]
            sides = {args[0].is_cpu, *(target.type == "cpu" for target in targets)}
        if len(sides) > 1 or (on_device and name == "lift_fresh" and args[0].numel()):
            raise _Uncapturable("copies values between the host and the GPU")
        return func(*args, **kwargs)


def _counts_a_mask(name: str, args: Any) -> bool:
    """Indexing by a mask calls `nonzero` out of a probe's sight, unless it only fills."""
    if name != "index" and not (name in ("index_put", "index_put_") and args[2].numel() > 1):
        return False
    return any(i is not None and i.dtype == torch.bool and not i.is_cpu for i in args[1])


def find_uncapturable(function: Callable[[], object]) -> str | None:
    """What `function` does that rules out capture, as a verb phrase; None if nothing."""
    try:
        with _Probe():
            function()
    except _Uncapturable as reason:
        return str(reason)
    return None


@contextmanager
def lasting_tensors() -> Iterator[list[Tensor]]:
    """On exit, the list has what probes saw being read and still exists, as in an `lru_cache`."""
    read: list[weakref.ref[Tensor]] = []
    lasting: list[Tensor] = []
    token = _read.set(read)
    try:
        yield lasting
    finally:
        _read.reset(token)
    lasting += (tensor for reference in read if (tensor := reference()) is not None)


def why_no_probe(model: nn.Module) -> str | None:
    """Dynamo gives up for good on code that it meets under a probe, or raises with `fullgraph`."""
    layers = (layer for layer in model.modules() if layer is not model)
    return "has layers under torch.compile" if any(map(is_compiled_by_user, layers)) else None


def uncapturable_in_call(function: Callable[..., object], args: Any, kwargs: Any) -> str | None:
    """The same, or a write to an argument, such as a cache: a graph writes only to its own copy."""
    before = state_of_arguments(args, kwargs)
    found = find_uncapturable(lambda: function(*args, **kwargs))
    # Using up a list leaves nothing for the caller to read: a UNet pops an adapter's residuals.
    return found or ("changes its arguments" if state_of_arguments(args, kwargs) - before else None)


def state_of_arguments(args: Any, kwargs: Any) -> Counter[Hashable]:
    """It differs after a write to a tensor, a list or a dict among them."""
    return Counter(
        (id(leaf), version_of(leaf) if isinstance(leaf, Tensor) else 0)
        for leaf in tree_leaves((args, kwargs))
    )


def unprobed() -> AbstractContextManager[Any]:
    """For compiled code, of which a probe would see only some inner workings."""
    is_probing = isinstance(get_current_dispatch_mode(), _Probe)
    return disable_current_modes() if is_probing else nullcontext()


class _HostTensorsProbe(torch.overrides.TorchFunctionMode):
    """`torch.tensor(..., device="meta")` skips the copy that a real device needs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.as_tensor) and not result.is_cpu:
            raise _Uncapturable("copies values between the host and the GPU")
        return result


def uncapturable_in_scheduler(scheduler: Any, sample: Tensor) -> str | None:
    """Rehearse a copy of the scheduler on meta tensors, which stand in for the GPU's."""
    name = type(scheduler).__name__
    if not is_from_known_package(scheduler) or any(map(callable, vars(scheduler).values())):
        return f"{name} runs custom code"
    rehearsal = copy.deepcopy(scheduler)

    def step_through() -> None:
        latents = torch.empty_like(sample, device="meta")
        with _HostTensorsProbe():
            for timestep in rehearsal.timesteps:
                latents = rehearsal.scale_model_input(latents, timestep)
                latents = rehearsal.step(latents, timestep, latents).prev_sample

    try:
        reason = find_uncapturable(step_through)
    except Exception as error:  # Meta tensors have no values, so code that needs one raises.
        reason = f"needs the values of its tensors ({first_line(error)})"
    return reason and f"{name} {reason}"


def fingerprint(value: Any) -> Hashable:
    """A key that differs whenever a scheduler's settings or tables do."""
    if isinstance(value, Tensor):
        if not value.is_cpu:
            return (value.shape, value.data_ptr())
        return (value.dtype, value.detach().double().numpy().tobytes())
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict):
        return tuple((key, fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(fingerprint, value))
    return value if isinstance(value, Hashable) else id(value)
