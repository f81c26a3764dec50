"""The memory that one call may take, and the refusal where that is too little."""

import math
from dataclasses import dataclass

from optpipe.errors import InputError
from optpipe.figures import memory_size

MIN_MARGIN = 256 * 2**20


def margin(working: int) -> int:
    """Left free beside the activations that a pass was seen to need. Later passes keep more: the
    constants of a second guidance branch, and the outputs that step caching extrapolates."""
    return max(working // 2, MIN_MARGIN)


@dataclass(frozen=True)
class Need:
    network: str
    weights: int
    tensors: int = 0
    """The most bytes of activations that are alive at once, where that is known."""

    @property
    def least(self) -> int:
        return self.weights + self.tensors

    @property
    def enough(self) -> int:
        """Workspaces and the allocator's gaps may take as much as the tensors."""
        return self.least + self.tensors + MIN_MARGIN


@dataclass(frozen=True)
class Budget:
    limit: int
    is_chosen: bool
    """By the user. Otherwise it is what the GPU has free."""

    def require(self, needs: list[Need], subject: str = "This call") -> None:
        if any(need.least > self.limit for need in needs):
            raise self.refusal(max(needs, key=lambda need: need.enough), subject)

    def refusal(self, need: Need, subject: str = "This call") -> InputError:
        """Where even `need.enough` has proved too little, no figure is known."""
        is_known, enough = need.enough > self.limit, memory_size(need.enough, math.ceil)
        amount = f"about {enough} of" if is_known else "more"
        have = "max_memory is" if self.is_chosen else "the GPU has only"
        more = "Raise max_memory (--max-memory)" + f" to {enough}" * is_known
        parts = f"{memory_size(need.weights)} of weights at once"
        fixes = [more if self.is_chosen else "Free memory"]
        if need.tensors or not is_known:
            parts += ", and its activations do not fit beside them"
            fixes.append("ask for a smaller size or batch")
            fixes += ["call pipe.vae.enable_tiling()"] if need.network == "vae" else []
        return InputError(
            f"{subject} needs {amount} GPU memory, and {have} {memory_size(self.limit)}: "
            f"{need.network} has {parts}. {', or '.join(fixes)}."
        )
