"""What a language model wrote, and the logits that it chose from."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from optpipe.runs.text.inputs import TextInputs
from optpipe.runs.text.sampling import TOP_K

ENDED = -1
"""Fills a row of tokens after its stop token."""
MAX_LOGIT_BYTES = 512 * 2**20
MAX_ROW_LOGIT_BYTES = 4 * 2**20
"""With `--inputs`, where all rows' logits would fill a disk."""
SKETCH_TOKENS = 64
"""More than sampling chooses from by default."""


@dataclass(frozen=True)
class Sketch:
    """The steps whose logits do not fit: each one's likeliest tokens, and the rest as one."""

    top_tokens: np.ndarray
    """int32, [batch, steps, SKETCH_TOKENS], the likeliest first."""
    top_logits: np.ndarray
    rest: np.ndarray
    """The log of the summed exponentials of all other logits: [batch, steps]."""
    size: np.ndarray
    """The largest magnitude of any logit, which keeps a NaN."""

    def __getitem__(self, index: Any) -> "Sketch":
        return Sketch(*(array[index] for array in vars(self).values()))


@dataclass(frozen=True)
class TextOutputs:
    tokens: np.ndarray
    """The new tokens: int64, [batch, steps]."""
    logits: np.ndarray
    """float32, [batch, steps, vocabulary], for as many of the first steps as fit the limit."""
    choices: int | None
    """Each token was chosen among so many likeliest by these logits. None if they were forced."""
    later: Sketch | None = None
    """The other steps, if there are any. A stored run may lack them."""
    cut_short: tuple[bool, ...] = ()
    """Whether each row ends early, though its last token is no stop token."""
    following: "TextOutputs | None" = None
    """The same model made to choose the other side's tokens, where those differ from its own."""

    def arrays(self) -> dict[str, np.ndarray]:
        later = vars(self.later) if self.later else {}
        return {"tokens": self.tokens, "logits": self.logits, **later}

    def is_finite(self) -> bool:
        values = [self.logits, *([self.later.size] if self.later else [])]
        own = all(np.isfinite(array).all() for array in values)
        return own and (self.following is None or self.following.is_finite())

    def row(self, index: int) -> np.ndarray:
        return self.tokens[index][self.tokens[index] != ENDED]

    def only(self, row: int) -> "TextOutputs":
        """A copy, as if the row had been generated alone."""
        steps = len(self.row(row))
        later = self.later if steps > self.kept_steps else None
        return TextOutputs(
            self.tokens[[row], :steps],
            self.logits[[row], :steps],
            self.choices,
            later and later[[row], : steps - self.kept_steps],
            self.cut_short[row : row + 1],
            self.following and self.following.only(row),
        )

    @property
    def kept_steps(self) -> int:
        return self.logits.shape[1]


def choices_for(inputs: TextInputs) -> int:
    top_k = (inputs.arguments or {}).get("top_k", TOP_K)
    return (top_k or sys.maxsize) if inputs.temperature else 1


def find_cut_short(tokens: np.ndarray, inputs: TextInputs) -> tuple[bool, ...]:
    rows = (row[row != ENDED] for row in tokens)
    return tuple(
        len(row) < inputs.max_new_tokens and row[-1] not in inputs.stop_tokens for row in rows
    )


def steps_that_fit(batch: int, vocabulary: int, by_row: bool = False) -> int:
    room = MAX_ROW_LOGIT_BYTES if by_row else MAX_LOGIT_BYTES // batch
    return max(1, room // (4 * vocabulary))
