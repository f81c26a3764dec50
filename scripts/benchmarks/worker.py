"""A process that runs functions on request, each within a time limit."""

import faulthandler
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_GRACE_SECONDS = 3


class Failure(Exception):
    """A request raised, ran out of time, or ended its worker."""


class _OutOfTime(BaseException):
    """Not an Exception, which a compiler would catch."""


class Worker:
    def __init__(self, start_method: str, log: Path) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._pipe, theirs = context.Pipe()
        # Not a daemon, which could not start Inductor's processes.
        self._process = context.Process(target=_serve, args=(theirs, log))
        self._process.start()
        theirs.close()

    def call(self, limit: float, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)` in the worker, which outlives an error or a delay if it can."""
        if limit <= 0:
            raise Failure("The deadline had passed.")
        try:
            self._pipe.send((limit, function, args))
            if not self._pipe.poll(limit + _GRACE_SECONDS):
                raise TimeoutError
            result = self._pipe.recv()
        except (EOFError, OSError) as error:
            self.stop()
            raise Failure(f"The worker hung or ended ({error!r}). See the log.") from None
        if isinstance(result, Failure):
            raise result
        return result

    def stop(self) -> None:
        if not self._pipe.closed:
            self._pipe.close()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With its compilers.
            self._process.kill()


def _serve(pipe: Connection, log: Path) -> None:
    os.setpgid(0, 0)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    signal.signal(signal.SIGALRM, _interrupt)
    with suppress(EOFError):
        while True:
            pipe.send(_answer(*pipe.recv()))


def _answer(limit: float, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        signal.setitimer(signal.ITIMER_REAL, limit)
        return function(*args)
    except (Exception, _OutOfTime):
        return Failure(traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _interrupt(*_: object) -> None:
    raise _OutOfTime
