"""The processes that torchrun starts for one command. Alone, none of this imports torch."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from optpipe.errors import OptpipeError, first_line
from optpipe.profile import Profile
from optpipe.runtime import ranks

# A rank may wait long for slower ones. It learns of a dead one at once, from its socket.
_PATIENCE = timedelta(days=7)


def is_first() -> bool:
    """Whether this is the rank that prints, and that writes run.json."""
    return ranks.rank() == 0


def computes_together(profile: Profile) -> bool:
    """Whether every rank takes part in each call. Otherwise each has rows of its own."""
    return ranks.world_size() > 1 and any(rule.name == "parallel" for rule in profile.rules)


def device_for(asked: str | None) -> str | None:
    if ranks.world_size() == 1 or asked not in (None, "auto", "cuda"):
        return asked
    own = ranks.local_device()
    return str(own) if own.type == "cuda" else asked


def join(device: str | None) -> None:
    if ranks.world_size() > 1:
        from optpipe.loading.options import choose_device

        ranks.join(choose_device(device))
        _group()


def from_first(message: bytes) -> bytes:
    """Waits for every rank, and gives each the first one's message."""
    if ranks.world_size() == 1:
        return message
    import torch
    from torch import distributed

    with _losses_explained():
        length = torch.tensor([len(message) * is_first()])
        distributed.all_reduce(length, group=_group())
        data = bytearray(message if is_first() else int(length))
        if data:
            distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, group=_group())
    return bytes(data)


def as_first_finds(is_true: bool) -> bool:
    return bool(from_first(b"1" * is_true))


def wait() -> None:
    from_first(b"")


@functools.cache
def _group() -> Any:
    from torch import distributed

    ranks.join()
    with _losses_explained():
        return distributed.new_group(backend="gloo", timeout=_PATIENCE)


@contextmanager
def _losses_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OptpipeError(
            f"Rank {ranks.rank()} stops, since another rank has. With --inputs, finished batches "
            f"are kept, and --resume does the rest. ({first_line(error)[:200]})"
        ) from error
