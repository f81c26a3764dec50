"""Work that does not depend on the latents: done once a call, or for many steps at once."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from optpipe.transforms.step_cache.clock import index_of_view

HOISTED_ROWS = 32  # Steps times batch, hoisted at once: 68 MB of modulation for FLUX.


class Hoisted:
    """What has been computed ahead for one guidance branch of one call."""

    def __init__(self) -> None:
        self._results: dict[Callable[..., Any], Any] = {}
        self._by_step: dict[tuple[Tensor, int], Any] = {}

    def once(self, function: Callable[..., Any], *args: Any) -> Any:
        if function not in self._results:
            self._results[function] = function(*args)
        return self._results[function]

    def at_step(
        self, function: Callable[[Tensor], Iterable[Any]], timesteps: Tensor, step: int, most: int
    ) -> Any:
        """`function` gives a result for each timestep, and gets up to `most` of them at once."""
        if (timesteps, step) not in self._by_step:
            results = function(timesteps[step : step + max(most, 1)])
            self._by_step = {(timesteps, n): result for n, result in enumerate(results, step)}
        return self._by_step[timesteps, step]


def read_later(flag: Tensor) -> Callable[[], bool]:
    """Reading it then waits for no work that was queued meanwhile, so the GPU is never idle."""
    if not flag.is_cuda:
        return lambda: bool(flag)
    copy, copied = flag.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(flag.device))

    def read() -> bool:
        copied.synchronize()
        return bool(copy)

    return read


class Timeline:
    """Which step of its call a pipeline is at, told by the timestep that its denoiser is given."""

    def __init__(self, timesteps: Tensor, as_given: Tensor) -> None:
        self.timesteps = timesteps
        self.as_given = as_given
        """The same, in the form that the denoiser gets them."""
        self._values: list[float] = []

    def index_of(self, timestep: Tensor) -> int | None:
        if (index := index_of_view(timestep, self.as_given)) is not None:
            return index  # Nothing waits for the GPU.
        self._values = self._values or self.as_given.tolist()
        first, *others = set(timestep.flatten().tolist())
        return self._values.index(first) if first in self._values and not others else None
