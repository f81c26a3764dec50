"""This process's place among those that torchrun started. Reading it imports no torch."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta
from typing import TYPE_CHECKING

from optpipe.errors import InputError, OptpipeError, first_line

if TYPE_CHECKING:
    import torch

TIMEOUT = timedelta(minutes=20)
"""The longest wait for a rank that is alive but silent. Loading a large model can take minutes."""


def _number(name: str, least: int, default: int) -> int:
    value = os.environ.get(name, "").strip() or str(default)
    if not (value.isdecimal() and len(value) < 10 and int(value) >= least):
        raise InputError(
            f"{name}={value!r} is not a whole number, {least} or more. "
            "Unset it, and let torchrun set it."
        )
    return int(value)


def world_size() -> int:
    return _number("WORLD_SIZE", 1, 1)


def rank() -> int:
    size = world_size()
    if size == 1:  # Job schedulers set RANK for their own ends.
        return 0
    if (own := _number("RANK", 0, size)) >= size:
        raise InputError(
            f"WORLD_SIZE is {size}, so RANK must be from 0 to {size - 1}. "
            "Start the processes with torchrun, or unset WORLD_SIZE."
        )
    return own


def local_size() -> int:
    """The ranks on this machine."""
    return _number("LOCAL_WORLD_SIZE", 1, world_size())


def local_device() -> torch.device:
    """This rank's own GPU, or the CPU if the machine has none."""
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    if world_size() == 1:
        return torch.device("cuda")
    index, count = _number("LOCAL_RANK", 0, rank()), torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"This is process {index + 1} on a machine with {count} GPU{'s' * (count > 1)}. "
            f"Use torchrun --nproc-per-node {count}, or the device cpu."
        )
    return torch.device("cuda", index)


def join(device: torch.device | None = None) -> None:
    """Start the process group for `device`, unless this process is alone or has one already."""
    if world_size() == 1:
        return
    import torch
    from torch import distributed

    if not distributed.is_available():
        raise InputError("This build of PyTorch has no torch.distributed. Run one process.")
    if distributed.is_initialized():
        return
    if device is None or (device.type == "cuda" and device.index is None):
        device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    own, size = rank(), world_size()
    try:
        distributed.init_process_group(backend, rank=own, world_size=size, timeout=TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise OptpipeError(
            f"Rank {own} of {size} cannot reach the others: {first_line(error)}. "
            "Start the processes with torchrun, or unset WORLD_SIZE."
        ) from error
    if device.type != "cuda":  # Closing nccl can wait for the others, and hide this rank's failure.
        atexit.register(leave)


def leave() -> None:
    if world_size() == 1:
        return
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group()
