"""Watching modules' inputs and outputs, without changing the path that a call takes.

A forward hook would send a fused forward back to the stock one, and so hide the very code in
question. A recorder goes where `nn.Module.compile` puts its function. It sees only the modules that
are called.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optpipe.runtime.journal import Journal
from optpipe.runtime.target import models_in

MAX_CALLS, MAX_VALUES = 16, 2048
"""What is kept for a module: its first calls, and of each a sample of the values."""


class Sample(NamedTuple):
    shape: tuple[int, ...]
    values: Tensor


class Call(NamedTuple):
    input: Sample | None
    output: Sample | None
    returned_before: int
    """How many of the trace's calls had returned when this one began."""


@dataclass
class Trace:
    calls: dict[tuple[str, int], Call] = field(default_factory=dict)
    """By path and number, in the order in which they returned."""
    counts: Counter[str] = field(default_factory=Counter)


@contextmanager
def recording(pipe: Any) -> Iterator[Trace]:
    trace = Trace()

    def recorder_for(path: str, module: nn.Module) -> Any:
        def recorder(*args: Any, **kwargs: Any) -> Any:
            number = trace.counts[path] = trace.counts[path] + 1
            if number > MAX_CALLS:
                return module._call_impl(*args, **kwargs)
            given, returned = _sample((args, kwargs)), len(trace.calls)
            result = module._call_impl(*args, **kwargs)
            trace.calls[path, number] = Call(given, _sample(result), returned)
            return result

        return recorder

    with Journal() as journal:
        for name, network in models_in(pipe).items():
            for path, module in network.named_modules(prefix=name):
                # Decoding would take a recorder on a language model's root for `model.compile()`.
                if module is not pipe:
                    journal.set(module, "_compiled_call_impl", recorder_for(path, module))
        yield trace


def _sample(value: Any) -> Sample | None:
    """Of the first tensor in it whose floats have 16 bits or more."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if type(value) in (list, tuple):
        return next(filter(None, map(_sample, value)), None)
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1):
        return None
    values = value.detach().flatten()[_places(value.numel()).to(value.device)]
    return Sample(tuple(size for size in value.shape if size != 1), values.float().cpu())


@lru_cache(256)
def _places(count: int) -> Tensor:
    if count <= MAX_VALUES:
        return torch.arange(count)
    return torch.randint(count, (MAX_VALUES,), generator=torch.Generator().manual_seed(0))


def distance(expected: Sample | None, found: Sample | None) -> float | None:
    """The relative error, or None if the two cannot be compared."""
    if expected is None or found is None or expected.shape != found.shape:
        return None
    if not expected.values.isfinite().all():
        return None
    error = (found.values - expected.values).norm() / expected.values.norm().clamp(min=1e-30)
    return float(error.nan_to_num(nan=torch.inf, posinf=torch.inf))
