"""Turning whatever ends a command into a message and an exit status."""

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from optpipe.cli import terminal
from optpipe.errors import OptpipeError, first_line


class _Terminated(BaseException):
    """SIGTERM as an exception, so that it unwinds and cleans up as Ctrl-C does."""


@contextmanager
def _sigterm_raises() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _explain(error: Exception) -> str:
    if isinstance(error, OptpipeError):
        return str(error)
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return (
            "Out of memory. Try --profile low_memory or --max-memory, a smaller --batch, --size "
            "or --frames, or --dtype float16."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return f"{type(error).__name__}: {first_line(error)} (OPTPIPE_DEBUG=1 shows the traceback)"


@contextmanager
def guarded() -> Iterator[None]:
    try:
        with _sigterm_raises():
            yield
    except (KeyboardInterrupt, _Terminated) as stop:
        terminal.fail("Interrupted.")
        number = signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT
        raise typer.Exit(128 + number) from None
    except BrokenPipeError:
        raise  # Typer ends quietly when a reader such as `head` has gone.
    except Exception as error:
        if os.environ.get("OPTPIPE_DEBUG", "").strip().lower() in ("1", "true", "on", "yes"):
            traceback.print_exc()
        terminal.fail(f"Error: {_explain(error)}")
        raise typer.Exit(error.exit_status if isinstance(error, OptpipeError) else 3) from None
