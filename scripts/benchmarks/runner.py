"""Building every side in parallel, then timing them one at a time."""

import json
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from optpipe.atomic import write_atomically
from optpipe.measure.rounds import Visit, interleave
from optpipe.measure.worker import Failed

from . import remote
from .plan import Check, Job, Options, Side, Suite
from .worker import JobWorker

REQUEST_SECONDS = 40
"""The limit on each request after the builds."""
_PRELOADED = [
    "scripts.benchmarks.__main__",
    "torch._inductor.compile_fx",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
]


@dataclass
class Result:
    suite: str
    case: str
    side: str
    build_seconds: float | None = None
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """By metric, the median of each round."""
    check: Check | None = None


@dataclass(frozen=True)
class _Entry:
    job: Job
    side: Side
    result: Result

    def __str__(self) -> str:
        return f"{self.side.case}, {self.side.name}"


class Runner:
    def __init__(self, suites: dict[str, Suite], options: Options, out: Path) -> None:
        self.machine = ""
        self.failures: dict[str, str] = {}
        self._options, self._out = options, out
        self._start = time.monotonic()
        self._start_method = "forkserver"
        self._jobs = [job for suite in suites.values() for job in suite.jobs]
        self._entries = [
            _Entry(job, side, Result(name, side.case, side.name))
            for name, suite in suites.items()
            for job in suite.jobs
            for side in job.sides
        ]
        self.results = [entry.result for entry in self._entries]
        self._workers: dict[str, JobWorker] = {}
        self._lock = threading.Lock()

    def run(self, workers: int, deadline: float) -> None:
        pool = ThreadPoolExecutor(workers)
        try:
            self._build_all(pool, deadline)
            self._say("Timing")
            for case in dict.fromkeys(entry.side.case for entry in self._entries):
                self._time([entry for entry in self._entries if entry.side.case == case])
            self._say("Checking outputs")
            self._in_every_worker(self._check)
            if self._options.kernels:  # Last, as a process that has been profiled stays slower.
                self._say("Profiling")
                for entry in self._working(self._entries):  # In turn, or they share the GPU.
                    with self._attempt(entry):
                        self._profile(entry)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in list(self._workers.values()):
                worker.close()
        self._say("Done")

    def _build_all(self, pool: ThreadPoolExecutor, deadline: float) -> None:
        jobs = sorted(self._jobs, key=lambda job: -job.cost)
        # A new interpreter need not wait for the server's imports.
        head = [pool.submit(self._build, jobs.pop(0), deadline)] if jobs[0].fresh else []
        self._start_server()
        for future in [*head, *(pool.submit(self._build, job, deadline) for job in jobs)]:
            future.result()

    def _start_server(self) -> None:
        """Workers are forked with the libraries imported, unless an import has touched CUDA."""
        multiprocessing.set_forkserver_preload(_PRELOADED)
        probe = JobWorker(self._start_method, self._out / "workers.log")
        try:
            self.machine = probe.call(300, remote.describe_machine, self._options.device)
        except Failed as failure:
            self._say(f"Spawning workers, as a forked one failed: {str(failure)[-300:]}")
            self._start_method = "spawn"
            self.machine = remote.describe_machine(self._options.device)
        finally:
            probe.close()
        self._say(self.machine)

    def _build(self, job: Job, deadline: float) -> None:
        start = self._elapsed()
        with self._attempt(job.name):
            if start > deadline:
                raise Failed("The deadline had passed.")
            method = "spawn" if job.fresh else self._start_method
            worker = self._workers[job.name] = JobWorker(method, self._out / "workers.log")
            try:
                worker.call(deadline - start, remote.set_up, job, self._options.device)
            except Failed:
                self._workers.pop(job.name).close()
                raise
            for entry in self._entries:
                if entry.job is job and not entry.side.late:
                    self._build_side(entry, deadline - self._elapsed())
            if not job.sides:
                worker.close()
        self._say(f"{job.name} took {self._elapsed() - start:.0f} s")

    def _build_side(self, entry: _Entry, limit: float) -> None:
        start = self._elapsed()
        with self._attempt(entry):
            self._ask(entry, remote.build, limit)
            entry.result.build_seconds = self._elapsed() - start

    def _time(self, entries: list[_Entry]) -> None:
        for entry in self._working(entries):
            if entry.side.late:
                self._build_side(entry, REQUEST_SECONDS)
        interleave(entries, self._visit, self._options.rounds, lambda _: None)
        self._save()

    def _visit(self, entry: _Entry) -> Visit:
        """A side has several metrics, so its rounds are kept in its result."""
        if self._working([entry]):
            with self._attempt(entry, save=False):
                for metric, seconds in self._ask(entry, remote.sample).items():
                    entry.result.seconds.setdefault(metric, []).append(seconds)
        return Visit(0)

    def _check(self, entry: _Entry) -> None:
        entry.result.check = self._ask(entry, remote.check)

    def _profile(self, entry: _Entry) -> None:
        text = self._ask(entry, remote.profile)
        with self._lock, (self._out / "kernels.txt").open("a") as file:
            file.write(f"== {entry}\n{text}\n\n")

    def _in_every_worker(self, action: Callable[[_Entry], None]) -> None:
        def visit(job: Job) -> None:
            for entry in self._working(e for e in self._entries if e.job is job):
                with self._attempt(entry):
                    action(entry)

        # An offloaded side is profiled within its check, and needs the GPU to itself.
        with ThreadPoolExecutor(1 if self._options.kernels else len(self._jobs)) as pool:
            list(pool.map(visit, self._jobs))

    def _working(self, entries: Iterable[_Entry]) -> list[_Entry]:
        return [e for e in entries if e.job.name in self._workers and str(e) not in self.failures]

    def _ask(self, entry: _Entry, what: Callable[[Side], Any], limit: float | None = None) -> Any:
        limit = REQUEST_SECONDS if limit is None else limit
        return self._workers[entry.job.name].call(limit, what, entry.side)

    @contextmanager
    def _attempt(self, subject: object, save: bool = True) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            with self._lock:
                self.failures[str(subject)] = str(failure)
            self._say(f"FAILED {subject}: {str(failure)[-1200:]}")
        if save:
            self._save()

    def _save(self) -> None:
        with self._lock:
            record = {
                "machine": self.machine,
                "weights": "trained demo and random" if self._options.tiny else "random",
                "options": asdict(self._options),
                "results": [vars(result) for result in self.results],
                "failures": self.failures,
            }
            text = json.dumps(record, default=asdict)
            write_atomically(self._out / "results.json", text.encode())

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _say(self, message: str) -> None:
        print(f"[{self._elapsed():3.0f} s] {message}\n", end="", flush=True)
