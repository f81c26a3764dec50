"""Giving each image of a batch the noise that it would get alone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from optpipe.runtime.journal import Journal


def global_random_state(device: torch.device) -> list[bytes]:
    """It moves if a call draws noise that no row's generator decides."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.numpy().tobytes() for state in states]


@contextmanager
def scheduler_seeded(scheduler: Any, seeds: Sequence[int]) -> Iterator[None]:
    """For pipelines, such as DiT's and FLUX's, that hand their scheduler no generator."""
    step, noise = scheduler.step, _RowNoise(seeds)

    @functools.wraps(step)  # Pipelines read its signature.
    def seeded_step(*args: Any, **kwargs: Any) -> Any:
        with noise:
            return step(*args, **kwargs)

    with Journal() as journal:
        journal.set(scheduler, "step", seeded_step)
        yield


class _RowNoise(TorchFunctionMode):
    """Stands in for the global generator, with one for each row."""

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__()
        self._seeds = seeds
        self._generators: list[torch.Generator] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        shape = args[0] if func is torch.randn and args else None
        is_global = isinstance(shape, Sequence) and shape and kwargs.get("generator") is None
        if not is_global or args[0][0] % len(self._seeds):
            return func(*args, **kwargs)
        if not self._generators:
            device = kwargs.get("device") or "cpu"
            self._generators = [torch.Generator(device).manual_seed(seed) for seed in self._seeds]
        # With guidance, DiT's scheduler steps two copies of the batch.
        own = (args[0][0] // len(self._seeds), *args[0][1:])
        rows = [func(own, **kwargs | {"generator": generator}) for generator in self._generators]
        return torch.stack(rows, dim=1).flatten(0, 1)
