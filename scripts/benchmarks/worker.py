"""A worker that keeps its built sides through an error or a delay, and logs what it prints."""

import faulthandler
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from optpipe.errors import OptpipeError
from optpipe.measure.worker import Failed, OutOfTime, Worker

_GRACE_SECONDS = 3


class _Interrupted(BaseException):
    """Not an Exception, which a compiler would catch."""


class JobWorker(Worker):
    def __init__(self, start_method: str, log: Path) -> None:
        super().__init__(partial(_Server, log), start_method)
        self._group: int | None = None
        self._is_closed = False

    def call(self, limit: float, function: Callable[..., Any], *args: Any) -> Any:
        if limit <= 0 or self._is_closed:
            raise Failed("The worker has ended." if self._is_closed else "The deadline had passed.")
        try:
            self._group = self._group or self.ask("setup")
            result = self.ask("call", limit, function, args, seconds=limit + _GRACE_SECONDS)
        except (OptpipeError, OutOfTime) as error:
            raise Failed(f"The worker hung or ended ({error!r}). See the log.") from None
        if isinstance(result, Failed):
            raise result
        return result

    def close(self) -> None:
        if self._group and not self._is_closed:
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)  # With its compilers.
        self._is_closed = True
        super().close()


class _Server:
    def __init__(self, log: Path) -> None:
        os.setpgid(0, 0)
        with log.open("a") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        faulthandler.enable()
        signal.signal(signal.SIGALRM, _interrupt)

    def setup(self) -> int:
        return os.getpid()

    def call(self, limit: float, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            signal.setitimer(signal.ITIMER_REAL, limit)
            return function(*args)
        except (Exception, _Interrupted):
            return Failed(traceback.format_exc())
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _interrupt(*_: object) -> None:
    raise _Interrupted("out of time")
