"""What can be timed. Importing this imports no torch."""

from contextlib import AbstractContextManager
from typing import Any, Protocol


class Timed(Protocol):
    device: Any

    def time(self) -> float: ...

    def outputs_to_judge(self, optimized: Any) -> Any:
        """After the timed calls. The optimized side goes first, and is given None."""

    def figures(self, median: float, repeats: int) -> dict[str, Any]:
        """What a benchmark reports besides the time of a call."""

    def compiled(self) -> AbstractContextManager[None]:
        """Makes the calls as `--against compile` does."""
