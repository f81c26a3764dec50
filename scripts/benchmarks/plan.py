"""What a suite asks to have built and timed."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch.nn import Module

import optpipe
from optpipe.profile import load_profile

Item = TypeVar("Item")
Timer = Callable[[], list[float]]
"""Takes one round of samples, in seconds a call."""


@dataclass(frozen=True)
class Options:
    device: str
    tiny: bool
    models: tuple[str, ...]
    orders: tuple[str, ...]
    pipelines: tuple[str, ...]
    llamas: tuple[str, ...]
    denoisers: tuple[str, ...]
    variants: tuple[tuple[str, ...], ...]
    """For each of optpipe's sides, the passes that it leaves out."""
    kernels: bool
    rounds: int
    generic: bool
    gpu_dtype: str = "float16"

    @property
    def dtype(self) -> str:
        return self.gpu_dtype if self.device == "cuda" else "float32"


@dataclass(frozen=True)
class Check:
    error: float
    """Relative to the reference."""
    passed: bool
    note: str = ""


@dataclass(frozen=True)
class Subject:
    """A side once it is built. It stays in its worker."""

    timers: dict[str, Timer]
    check: Callable[[], Check]
    profile: Callable[[], str]


@dataclass(frozen=True)
class Side:
    """One way to run one case."""

    case: str
    name: str
    build: Callable[[], Subject]
    late: bool = False
    """Building it is timed, and so waits until the machine is idle."""


@dataclass(frozen=True)
class Job:
    """The work of one process."""

    name: str
    cost: float
    """Rough seconds, so that the longest start first."""
    sides: Sequence[Side] = ()
    setup: Callable[[], object] | None = None
    threads: int = 1
    fresh: bool = False
    """A new interpreter, which has imported only what the job imports."""


@dataclass(frozen=True)
class Suite:
    title: str
    peer: str
    """The side that ours are compared with."""
    jobs: list[Job]


def keep_caches_in(folder: Path) -> None:
    os.environ.update(
        OPTPIPE_CACHE_DIR=str(folder / "optpipe"),
        TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
        TRITON_CACHE_DIR=str(folder / "triton"),
    )


def stock_file(case: str) -> Path:
    """Stock's worker leaves its results here: the GPU has no room for a copy in each worker."""
    return Path(os.environ["OPTPIPE_CACHE_DIR"]).with_name(f"stock-{case}.pt")


def sharing_weights(model: Module) -> Any:
    """A copy with modules of its own, and the same weights."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, shared)


def our_name(without: Sequence[str]) -> str:
    return "-".join(["ours", *without])


def groups_of(size: int, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def profile_without(name: str, passes: Sequence[str]) -> dict[str, Any]:
    """A shipped profile, with more passes deleted."""
    profile = load_profile(name).to_dict()
    deleted = [rule["delete_passes"] for rule in profile["rules"] if "delete_passes" in rule]
    if deleted:
        deleted[0]["passes"] += passes
    elif passes:
        profile["rules"].append({"delete_passes": {"passes": list(passes)}})
    return profile


def describe(applied: optpipe.Applied) -> str:
    """The fallbacks, and the passes that changed something."""
    stats = applied.stats
    changes = re.findall(r"\w+ [1-9]\d*(?=[,;]|$)", applied.report["compile"].note)
    fallbacks = " ".join([f"{stats.fallbacks} fallbacks", *(f"({why})" for why in stats.reasons)])
    return f"{fallbacks}; {', '.join(changes) or 'no pass changed anything'}"
