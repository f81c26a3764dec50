"""`optpipe.compare`: the command line's evidence, for any call that Python can make."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from optpipe import settings
from optpipe.errors import InputError, a_type
from optpipe.measure.rounds import MAX_ROUNDS, MIN_ROUNDS
from optpipe.profile import ProfileSource, load_profile

if TYPE_CHECKING:
    from optpipe.comparison.result import Comparison


def compare(
    pipe: Any,
    profile: ProfileSource | None,
    call: Callable[[Any], Any],
    *,
    seed: int = 0,
    rounds: int = MIN_ROUNDS,
) -> Comparison:
    """Run `call(pipe)` stock and with `profile`, judge its outputs, and time both in turns.

    `call` may return images, frames, audio, tensors, arrays, tokens, text, or containers of them.
    It runs many times, without gradients, and with torch, NumPy and `random` seeded. The pipeline
    and those generators are left as they were, after an error too, but for settings that `call`
    itself changes. A pipeline that was optimized gets its profile back but not its CUDA graphs, so
    warm it up again.

    The result is true if the outputs agree within the profile's tolerance.
    """
    settings.check_switches()
    resolved = load_profile(profile)
    if not callable(call):
        raise InputError(
            f"compare() needs a function of the pipeline, not {a_type(call)}. "
            "Write one such as `lambda pipe: pipe(prompt)`."
        )
    for name, value, least, most in ("seed", seed, 0, 2**32 - 1), ("rounds", rounds, 1, MAX_ROUNDS):
        if not (isinstance(value, int) and least <= value <= most):
            raise InputError(
                f"{name} must be a whole number from {least} to {most}, not {value!r}."
            )
    from optpipe.comparison.sides import compare_sides  # It imports torch.

    return compare_sides(pipe, resolved, call, seed, rounds)
