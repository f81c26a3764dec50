"""The memory that one call may take, and the refusal where that is too little."""

import math
from dataclasses import dataclass

from optpipe.errors import InputError
from optpipe.figures import memory_size

MIN_MARGIN = 256 * 2**20


def margin(working: int) -> int:
    """Left free beside the activations that a pass was seen to need. Later passes keep more: the
    constants of a second guidance branch, and a step cache's residuals."""
    return max(working // 2, MIN_MARGIN)


@dataclass(frozen=True)
class Need:
    network: str
    weights: int
    activations: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.activations


@dataclass(frozen=True)
class Budget:
    limit: int
    is_chosen: bool
    """By the user. Otherwise it is what the GPU has free."""

    def require(self, needs: list[Need], subject: str) -> None:
        most = max(needs, key=lambda need: need.total)
        if most.total <= self.limit:
            return
        least = memory_size(most.total, math.ceil)
        have = "max_memory is" if self.is_chosen else "the GPU has only"
        parts = f"{memory_size(most.weights)} of weights at once"
        fixes = [f"Set max_memory (--max-memory) to {least}" if self.is_chosen else "Free memory"]
        if most.activations:
            parts += f" and about {memory_size(most.activations)} of activations"
            fixes.append("ask for a smaller size or batch")
        if most.activations and most.network == "vae":
            fixes.append("call pipe.vae.enable_tiling()")
        raise InputError(
            f"{subject} needs at least {least} of GPU memory, and {have} "
            f"{memory_size(self.limit)}: {most.network} has {parts}. {', or '.join(fixes)}."
        )
