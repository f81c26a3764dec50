"""The functions that workers are asked to run."""

import logging
from importlib.metadata import version
from statistics import median

import torch

from .plan import Check, Job, Side, Subject
from .timing import tune_in_turns

_subjects: dict[tuple[str, str], Subject] = {}


def describe_machine(device: str) -> str:
    torch.ones(1, device=device)
    gpu = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    libraries = ("torch", "triton", "transformers", "diffusers")
    return ", ".join([gpu, *(f"{name} {version(name)}" for name in libraries)])


def set_up(job: Job, device: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {job.name}: %(message)s")
    logging.getLogger("optpipe").setLevel(logging.DEBUG)  # It gives the cause of a miss.
    torch.set_grad_enabled(False)
    torch.set_num_threads(job.threads)
    torch.ones(1, device=device)  # A context is slow to make, so not while holding the lock.
    if not any(side.late for side in job.sides):  # A timed start must pay for its own imports.
        from torch._inductor import config

        config.compile_threads = job.threads
        tune_in_turns()
    if job.setup:
        job.setup()


def build(side: Side) -> None:
    _subjects[side.case, side.name] = side.build()
    torch.cuda.empty_cache()


def sample(side: Side) -> dict[str, float]:
    timers = _subjects[side.case, side.name].timers
    return {metric: median(seconds) for metric, timer in timers.items() if (seconds := timer())}


def check(side: Side) -> Check:
    result = _subjects[side.case, side.name].check()
    torch.cuda.empty_cache()
    return result


def profile(side: Side) -> str:
    return _subjects[side.case, side.name].profile()
