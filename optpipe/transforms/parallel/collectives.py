"""What the ranks of a split model do together. Every rank must make the same calls, in order."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, distributed

from optpipe.errors import InputError, OptpipeError

_LOST = re.compile(r"gloo/transport|Connection (closed|reset) by peer|remote process exited")
_MOST_ROUNDING = 0.05
"""The relative distance beyond which two ranks' inputs differ by more than rounding."""


@contextmanager
def together() -> Iterator[None]:
    """Explain the failure of a collective."""
    try:
        yield
    except RuntimeError as error:
        if "Duplicate GPU" in str(error):
            raise InputError(
                "Two ranks share one GPU. Move each rank's model to cuda:LOCAL_RANK, or load it "
                "with optpipe.load(source, profile=...)."
            ) from error
        if not (isinstance(error, distributed.DistError) or _LOST.search(str(error))):
            raise
        raise OptpipeError(
            f"Rank {distributed.get_rank()} lost contact with another rank, which has ended, or "
            "has not answered in time. See that rank's output for the cause, and start all again: "
            "with --resume, if this is a run of --inputs."
        ) from error


class _WithoutGradient(torch.autograd.Function):
    """Autograd cannot see the other ranks, so the gradients that it found would be wrong."""

    @staticmethod
    def forward(context: Any, exchange: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
        return exchange(x.clone(), *options)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise InputError("The parallel rule has no gradient. Undo the profile before training.")


def _collective(exchange: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(exchange)
    def run(x: Tensor, *options: Any) -> Tensor:
        with together():
            if x.requires_grad:
                return _WithoutGradient.apply(exchange, x.contiguous(), *options)
            return exchange(x.contiguous(), *options)

    return run


@_collective
def summed(x: Tensor) -> Tensor:
    """The sum over ranks. It may overwrite `x`."""
    distributed.all_reduce(x)
    return x


@_collective
def gathered(x: Tensor, dim: int) -> Tensor:
    """Every rank's `x`, which have one shape, side by side."""
    parts = [torch.empty_like(x) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, x)
    return torch.cat(parts, dim)


@_collective
def from_first_rank(x: Tensor) -> Tensor:
    """Rank 0's `x`. It may overwrite this rank's."""
    distributed.broadcast(x, 0)
    return x


@contextmanager
def first_ranks_randomness(device: torch.device) -> Iterator[None]:
    """All ranks draw what rank 0 does. The others' own random state then goes on as it was."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=distributed.get_rank() > 0):
        torch.set_rng_state(from_first_rank(torch.get_rng_state().to(device)).cpu())
        for gpu in gpus:
            state = from_first_rank(torch.cuda.get_rng_state(gpu).to(gpu))
            torch.cuda.set_rng_state(state.cpu(), gpu)
        yield


def require_agreement(arguments: Mapping[str, Any], device: torch.device) -> None:
    """Raise on every rank, unless all have the same tensors, numbers and strings."""
    given = sorted(arguments.items())
    tensors = {name: x.detach() for name, x in given if isinstance(x, Tensor)}
    outline = [(name, x) for name, x in given if isinstance(x, int | float | str)]
    outline += [(name, str(x.shape)) for name, x in tensors.items()]
    digest = torch.tensor([zlib.crc32(repr(outline).encode())], device=device)
    if len(set(gathered(digest, 0).tolist())) > 1:
        raise _disagreement("settings or shapes")
    if tensors:
        votes = summed(torch.stack([_differs(x.to(device)) for x in tensors.values()]).int())
        if names := [name for name, count in zip(tensors, votes.tolist(), strict=True) if count]:
            raise _disagreement(", ".join(names))


def _differs(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return (from_first_rank(x.to(torch.int64, copy=True)) != x).any()
    first = from_first_rank(x.to(torch.float32, copy=True))
    return (first - x).norm() > _MOST_ROUNDING * first.norm()


def _disagreement(what: str) -> InputError:
    return InputError(
        f"The ranks were given different {what}. Under the parallel rule they compute one result "
        "together: make the same call, with the same seed, on every rank."
    )
