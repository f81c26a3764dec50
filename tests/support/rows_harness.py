"""Looking into runs of many rows, and making them in real processes."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np

from optpipe.cli import main
from optpipe.runs.folder import open_batches, open_run


def write(name, *lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return "--inputs", name


def images_of(folder):
    return np.concatenate(
        [batch.outputs.frames[:, 0] for batch in open_batches(open_run(Path(folder)))]
    )


def batches_in(folder):
    """Each batch's name, with what changes if it is written again."""
    records = sorted(Path(folder).glob("batches/[0-9]*/run.json"))
    return {path.parent.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in records}


def _command(arguments, environment, log, killed_at):
    gc.freeze()
    os.environ.update(environment)
    rename = Path.rename

    def rename_or_die(path, target):
        if target.name == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(path, target)

    Path.rename = rename_or_die
    with Path(f"{log}.out").open("w") as sys.stdout, Path(f"{log}.err").open("w") as sys.stderr:
        main(arguments)


def in_processes(count, *arguments, killed_at=None):
    """The status, output and errors of each rank. One is killed while saving batch `killed_at`.

    They are forked from a server that has imported the libraries, which is most of their cost.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "optpipe.cli",
            "optpipe.runs.batch.execute",
            "optpipe.families.dit.sampler",
            "optpipe.transforms.decode.generation",
            "optpipe.loading.checkpoint",
            "optpipe.loading.language",
            "optpipe.loading.sharded",
            "optpipe.runs.media.calling",
            "optpipe.runs.text.replay",
            "torch.distributed.tensor",
            "diffusers.pipelines.dit.pipeline_dit",
            "diffusers.pipelines.flux.pipeline_flux",
            "transformers.models.llama.modeling_llama",
            "transformers.models.auto.tokenization_auto",
        ]
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(count), "OPTPIPE_CACHE_DIR": os.environ["OPTPIPE_CACHE_DIR"]}
    words, processes = [str(argument) for argument in arguments], []
    for rank in range(count):
        environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        given = words, environment, f"../rank{rank}", killed_at
        processes.append(context.Process(target=_command, args=given))
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    return [
        (process.exitcode, *(Path(f"../rank{rank}.{end}").read_text() for end in ("out", "err")))
        for rank, process in enumerate(processes)
    ]
