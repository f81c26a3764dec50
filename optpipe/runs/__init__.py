"""The work behind the command line: run a profile, time it, save it and compare it.

torch comes in only through `execute` and `baseline`, so bad input is refused, and saved runs are
compared, without waiting for it.
"""

from collections.abc import Callable

Progress = Callable[[str], None]
"""Receives a line for the user before each slow stage."""
