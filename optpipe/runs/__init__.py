"""The work behind the command line: run a profile, time it, save it and compare it.

Images, videos and text are implementations of `kind.Kind`. torch comes in only with a model, so bad
input is refused, and saved runs are compared, without waiting for it.
"""

from collections.abc import Callable

Progress = Callable[[str], None]
"""Receives a line for the user before each slow stage."""
Stream = Callable[[str], None]
"""Receives a language model's text, piece by piece."""
