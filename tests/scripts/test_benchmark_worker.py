import os
import time

import pytest

from optpipe.measure.worker import Failed
from scripts.benchmarks.worker import JobWorker


@pytest.fixture
def worker(tmp_path):
    worker = JobWorker("spawn", tmp_path / "log")
    yield worker
    worker.close()


def test_a_worker_outlives_an_error_and_a_delay(worker):
    pid = worker.call(60, os.getpid)
    with pytest.raises(Failed, match="ZeroDivisionError"):
        worker.call(60, divmod, 1, 0)
    with pytest.raises(Failed, match="out of time"):
        worker.call(0.1, time.sleep, 60)
    assert worker.call(60, os.getpid) == pid != os.getpid()


def test_a_worker_that_ends_fails_every_later_request(worker):
    for request in [(os._exit, 1), (os.getpid,)]:
        with pytest.raises(Failed, match="ended"):
            worker.call(60, *request)
