"""What a language model wrote, and the logits that it chose from."""

from dataclasses import dataclass

import numpy as np

ENDED = -1
"""Fills a row of tokens after its stop token."""
MAX_LOGIT_BYTES = 512 * 2**20
MAX_ROW_LOGIT_BYTES = 4 * 2**20
"""With `--inputs`, where all rows' logits would fill a disk."""


@dataclass(frozen=True)
class TextOutputs:
    tokens: np.ndarray
    """The new tokens: int64, [batch, steps]."""
    logits: np.ndarray
    """float32, [batch, steps, vocabulary], for as many of the first steps as fit the limit."""
    greedy: bool
    """Whether each token was chosen as the likeliest by these logits."""

    def arrays(self) -> dict[str, np.ndarray]:
        return {"tokens": self.tokens, "logits": self.logits}

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.logits).all())

    def row(self, index: int) -> np.ndarray:
        return self.tokens[index][self.tokens[index] != ENDED]

    def only(self, row: int) -> "TextOutputs":
        """A copy, as if the row had been generated alone."""
        steps = len(self.row(row))
        return TextOutputs(self.tokens[[row], :steps], self.logits[[row], :steps], self.greedy)

    @property
    def kept_steps(self) -> int:
        return self.logits.shape[1]

    def notes(self) -> list[str]:
        cut = (
            f"Only the first {self.kept_steps} steps' logits fit the size limit. "
            "Later steps are judged by their tokens."
        )
        return [cut] if self.kept_steps < self.tokens.shape[1] else []


def steps_that_fit(batch: int, vocabulary: int, by_row: bool = False) -> int:
    room = MAX_ROW_LOGIT_BYTES if by_row else MAX_LOGIT_BYTES // batch
    return max(1, room // (4 * vocabulary))
