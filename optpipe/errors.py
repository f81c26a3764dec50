"""The errors that users see, and helpers for wording them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

USE_COMPARE = "In Python, optpipe.compare(pipe, profile, call) checks and times any call."
"""Ends a refusal of what the command line cannot run."""


class OptpipeError(Exception):
    """Base of every error that a user can cause."""

    exit_status = 3


class InputError(OptpipeError, ValueError):
    """A bad argument, setting or file."""

    exit_status = 2


class ProfileError(InputError):
    """A profile that cannot be read, or that does not fit the model."""


class RewriteError(OptpipeError):
    """A rule failed while rewriting. The pipeline was rolled back."""


class StrictError(OptpipeError):
    """A call, or a required rule, left the fast path under `strict=True`."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else lists them."""
    by_lowercase = {choice.lower(): choice for choice in sorted(choices)}
    nearest = get_close_matches(word.lower()[:200], by_lowercase, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean '{by_lowercase[nearest[0]]}'?"
    return f"Choose from: {abridge(by_lowercase.values(), 12)}."


def abridge(items: Iterable[str], limit: int = 4) -> str:
    listed = list(items)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def a_type(value: object) -> str:
    """What was given, to follow "not"."""
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """A library's error, of whatever class, becomes one line that starts with `problem`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{problem}: {first_line(error)}") from error
