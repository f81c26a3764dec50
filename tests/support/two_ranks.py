"""Runs the checks of parallel_checks.py on two real processes, and then kills one of them.

`python -m tests.support.two_ranks FOLDER [WORD]` prints the outcomes.
The ranks talk on loopback only. If there is a GPU, both use it, over nccl.
"""

import gc
import json
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed

import optpipe
from optpipe.runtime import ranks
from tests.support import fake_graphs, parallel_checks


def work(rank, port, folder, checks):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK="0",
        WORLD_SIZE="2",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
        TORCHELASTIC_USE_AGENT_STORE="True",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_HOSTID=f"rank{rank}",  # nccl refuses two ranks on one GPU of one host.
    )
    torch.set_num_threads(1)  # A pool made before the fork would be rebuilt in a race.
    torch.backends.cudnn.allow_tf32 = False
    ranks.TIMEOUT = timedelta(seconds=120)
    outcomes = {}
    try:
        for name, check in checks.items():
            with pytest.MonkeyPatch.context() as monkeypatch:
                if not torch.cuda.is_available():
                    fake_graphs.install(monkeypatch)
                monkeypatch.setattr("optpipe.transforms.cuda_graphs.graphs.MAX_EAGER_RUNS", 0)
                check(folder, monkeypatch)
            outcomes[name] = "passed"
    except BaseException:  # The ranks may be out of step now, so no further check is run.
        outcomes[name] = traceback.format_exc()
        return
    finally:
        (folder / f"rank{rank}.json").write_text(json.dumps(outcomes))
    lose_a_rank(rank, folder)


def lose_a_rank(rank, folder):
    def die(*_):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    pipe, model = parallel_checks.flux(), parallel_checks.load(folder / "llama")
    optpipe.optimize(pipe, "parallel")
    optpipe.optimize(model, "parallel")
    errors = []
    for call in (
        lambda: parallel_checks.draw(pipe, callback_on_step_end=die),
        lambda: parallel_checks.generate(model),
    ):
        with pytest.raises(optpipe.OptpipeError) as caught:
            call()
        errors.append([str(caught.value), repr(caught.value.__cause__)])
    (folder / "errors.json").write_text(json.dumps(errors))


def main(folder, word=""):
    parallel_checks.save_models(folder)
    checks = {name: check for name, check in parallel_checks.CHECKS.items() if word in name}
    gc.freeze()  # Or each rank would copy and walk all that the libraries have imported.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # Forking saves the imports, but CUDA does not survive it.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    workers = [
        context.Process(target=work, args=(rank, port, folder, checks), daemon=True)
        for rank in (0, 1)
    ]
    for worker in workers:
        worker.start()
    store = distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    for worker in workers:
        worker.join(600)
    del store
    results = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    print(json.dumps(results | {"checks": list(checks), "exits": [w.exitcode for w in workers]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
