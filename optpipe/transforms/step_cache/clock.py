"""Which step of its call a pipeline is at."""

from collections import Counter
from collections.abc import Hashable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from optpipe.runtime.call import PipelineCall
from optpipe.runtime.compat import tree_leaves


class Clock:
    """A step is all the passes at one timestep: two under CFG, or under Heun's method."""

    def __init__(self, scheduler: Any, count: int) -> None:
        """The call runs the last `count` of the scheduler's timesteps."""
        self._scheduler = scheduler
        self.timesteps = scheduler.timesteps
        self._values = torch.as_tensor(self.timesteps).tolist()
        self.steps = len(list(groupby(self._values[-count:])))
        self.step = -1
        self._start: Any = None
        self._now: Any = None
        self._passes: Counter[Hashable] = Counter()

    def arrive(self, model: Hashable, timestep: Any) -> int:
        """Returns the passes that `model` has made before in this step."""
        if (now := self._time_of(timestep)) != self._now:
            # A pipeline may go through its timesteps again, as for each chunk of a long video.
            is_start = now == self._start
            self._start = now if self._start is None else self._start
            self.step = 0 if is_start else (self.step + 1) % self.steps
            self._now, self._passes = now, Counter()
        self._passes[model] += 1
        return self._passes[model] - 1

    def _time_of(self, timestep: Any) -> Any:
        """Reading the timestep waits for the GPU, so that is the last resort."""
        index = index_of_view(timestep, self.timesteps)
        if index is None:
            index = getattr(self._scheduler, "step_index", None)
        if index is not None:
            return self._values[index : index + 1]
        # Pipelines rescale it as they like, and may give each token its own.
        return sum(float(torch.as_tensor(part).max()) for part in tree_leaves(timestep))


def clock_of(call: PipelineCall, denoiser: object, timestep: Any) -> Clock:
    key: Any = Clock, type(denoiser)  # Two experts share one.
    clock, scheduler = call.notes.get(key), call.pipeline.scheduler
    if clock is None or clock.timesteps is not scheduler.timesteps:
        # Not every pipeline that starts from an image says how many steps it runs.
        first = index_of_view(timestep, scheduler.timesteps) or getattr(scheduler, "begin_index", 0)
        left = len(scheduler.timesteps) - int(first or 0)
        clock = call.notes[key] = Clock(scheduler, min(call.count_steps(), left))
    return clock


def place_of(pipeline: Any) -> tuple[Tensor, int] | None:
    """Its scheduler's timesteps, and the one that is due, if the scheduler keeps count."""
    scheduler = getattr(pipeline, "scheduler", None)
    timesteps = getattr(scheduler, "timesteps", None)
    index = getattr(scheduler, "step_index", None) or getattr(scheduler, "begin_index", None) or 0
    is_known = isinstance(timesteps, Tensor) and timesteps.ndim == 1 and index < len(timesteps)
    return (timesteps, index) if timesteps is not None and is_known else None


def index_of_view(timestep: Any, timesteps: Any) -> int | None:
    """Its place, if it is a view of one of `timesteps`."""
    if not (isinstance(timestep, Tensor) and isinstance(timesteps, Tensor)):
        return None
    index = (timestep.data_ptr() - timesteps.data_ptr()) // timesteps.itemsize
    is_one_value = timestep.numel() == 1 or not any(timestep.stride())
    is_inside = timesteps.is_contiguous() and 0 <= index < timesteps.numel()
    return index if is_one_value and is_inside else None
