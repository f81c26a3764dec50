"""A bench in a process of its own, so that a candidate can crash it or be killed."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable
from typing import Any

from optpipe.errors import InputError, OptpipeError, first_line
from optpipe.runtime.monitor import each_warning_once

PATIENCE_SECONDS = 3600.0
"""For one measurement, which may have to compile."""


class Failed(OptpipeError):
    """The process raised, died or hung. The next question starts another."""


class OutOfTime(Exception):
    pass


class Worker:
    """Makes a bench there, and calls its methods by name."""

    def __init__(self, make_bench: Callable[[], Any], start_method: str = "spawn") -> None:
        self._context: Any = multiprocessing.get_context(start_method)  # A fork would break CUDA.
        self._make_bench = make_bench
        self._process: Any = None
        self._pipe: Any = None
        self._setup: Any = None

    def ask(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        if self._process is None:
            self._start()
        return self._exchange((method, arguments), seconds)

    def _start(self) -> None:
        self._pipe, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, self._make_bench))
        process.start()
        self._process = process
        theirs.close()
        try:
            setup = self._exchange(("setup", ()), None, patience=None)
        except OptpipeError as error:  # No candidate is to blame for this.
            kind = InputError if isinstance(error, InputError) and not self._setup else OptpipeError
            prefix = "" if kind is InputError else "The stock model does not run: "
            raise kind(f"{prefix}{error}") from None
        if self._setup not in (None, setup):
            self.close()
            raise OptpipeError("The model or its inputs changed during the search. Start it again.")
        self._setup = setup

    def _exchange(
        self, question: Any, seconds: float | None, patience: float | None = PATIENCE_SECONDS
    ) -> Any:
        budgeted = seconds is not None and seconds < PATIENCE_SECONDS
        try:
            self._pipe.send(question)
            if not self._pipe.poll(seconds if budgeted else patience):
                self.close()
                raise OutOfTime if budgeted else Failed("it gave no answer in an hour")
            outcome, answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(10)
            outcome, answer = "failed", _cause_of_death(self._process.exitcode)
        if outcome == "refused":
            raise InputError(answer)
        if outcome == "failed":
            self.close()  # After an error of CUDA's, or half an undo, it cannot be trusted.
            raise Failed(answer)
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _cause_of_death(status: int | None) -> str:
    if status == -9:
        return "its process was killed, perhaps for want of memory"
    return f"its process ended with status {status}"


@each_warning_once()
def _serve(pipe: Any, make_bench: Callable[[], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    os.dup2(2, 1)  # Libraries print too.
    bench = None
    while True:
        try:
            method, given = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            if bench is None:
                bench = make_bench()
                gc.freeze()  # Each visit collects garbage, and need not walk the libraries.
            reply = "done", getattr(bench, method)(*given)
        except InputError as error:
            reply = "refused", str(error)
        except Exception as error:
            reply = "failed", f"{type(error).__name__}: {first_line(error)[:300]}"
        try:
            pipe.send(reply)
        except ConnectionError:
            return
