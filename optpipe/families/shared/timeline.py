"""Which step of its call a pipeline is at, told by the timestep that its denoiser is given."""

from torch import Tensor


class Timeline:
    def __init__(self, timesteps: Tensor, as_given: Tensor) -> None:
        self.timesteps = timesteps
        self.as_given = as_given
        """The same, in the form that the denoiser gets them."""
        self.index = len(timesteps)
        """Of the latest timestep."""
        self.first = self.index
        """Image-to-image pipelines run only the end of the schedule."""
        self.earlier_passes = 0
        """At this timestep. CFG makes two."""
        self._values: list[float] = []

    def arrive(self, timestep: Tensor) -> bool:
        """False if this is not one of the scheduler's timesteps."""
        if (index := self._index_of(timestep)) is None:
            return False
        self.earlier_passes = self.earlier_passes + 1 if index == self.index else 0
        self.first = index if index < self.index else self.first
        self.index = index
        return True

    def _index_of(self, timestep: Tensor) -> int | None:
        known = self.as_given
        index = (timestep.data_ptr() - known.data_ptr()) // known.itemsize
        is_one_value = timestep.numel() == 1 or not any(timestep.stride())
        if is_one_value and known.is_contiguous() and 0 <= index < len(known):
            return index  # It is a view, so nothing waits for the GPU.
        self._values = self._values or known.tolist()
        first, *others = set(timestep.flatten().tolist())
        return self._values.index(first) if first in self._values and not others else None
