"""What decoding asks of a model: its logits, with attention and the cache left to the caller."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from optpipe.kernels.attention.decode_attention import HALVES
from optpipe.kernels.attention.prefill_attention import AttentionOptions
from optpipe.kernels.rotary import RotaryOptions


class Heads(NamedTuple):
    """What a layer attends with. q, k and v are [batch, tokens, heads, head size] views, and q and
    k still need `turning`: their norm, and their rotation by `cos` and `sin`."""

    query: Tensor
    key: Tensor
    value: Tensor
    cos: Tensor | None
    sin: Tensor | None
    scale: float
    options: AttentionOptions
    turning: RotaryOptions = HALVES


Attend = Callable[[int, Heads], Tensor]
"""From a layer's number and its heads to [batch, tokens, width]."""


@dataclass(frozen=True)
class Pass:
    """A decoding step or a prefill. All that differs between a graph's replays is in tensors."""

    tokens: Tensor
    positions: Tensor
    attend: Attend
    seen: Tensor
    """The number of tokens before these."""
    last: Tensor | None = None
    """Among several tokens, the place of the one whose logits are wanted."""
    recurrent_parts: list[Any] = field(default_factory=list)


class Blocks(Protocol):
    def unsupported_reason(self) -> str | None:
        """Why the model's own forward pass must run, if it must."""

    def logits(self, asked: Pass, /) -> Tensor:
        """[batch, 1, vocabulary]"""
