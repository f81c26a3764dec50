"""What `explain` and `tune` find, and the files that keep it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from optpipe.atomic import write_atomically
from optpipe.errors import InputError, first_line
from optpipe.measure.rounds import Saving, Side
from optpipe.profile import Tolerance
from optpipe.runs.record import DAMAGE, read_json, to_json

FORMAT_VERSION = 1
RANDOM_WEIGHTS = "Random weights: times and memory are real, but quality figures mean nothing."


@dataclass(frozen=True)
class Setup:
    """Everything that a measurement depends on, besides the rules."""

    kind: str
    model: str
    random_weights: bool
    dtype: str
    inputs: dict[str, Any]
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    triton: bool

    def __str__(self) -> str:
        weights = " (random weights)" if self.random_weights else ""
        device, name = self.hardware.get("device"), self.hardware.get("name")
        return f"{self.model}{weights}: {self.dtype}, {device} ({name})"

    @property
    def call(self) -> str:
        names = ("batch", "steps", "size", "frames", "guidance", "max_new_tokens", "seed")
        given = [name for name in names if self.inputs.get(name) is not None]
        return ", ".join(f"{name.replace('_', ' ')} {self.inputs[name]}" for name in given)


@dataclass(frozen=True)
class Quality:
    """The distance from stock, on the worst row."""

    error: float | None
    """The RMS error of pixels in 0..1, or the KL divergence. None if the outputs are broken."""
    psnr: float | None = None
    """None for text, and where the error is 0."""
    latent_error: float | None = None
    top1: float | None = None
    skipped_steps: int | None = None
    """None without `cache_steps`."""
    fp8_attentions: int | None = None
    """None without `quantize_attention`."""

    @property
    def size(self) -> float:
        return math.inf if self.error is None else self.error

    def meets(self, bound: Tolerance) -> bool:
        if self.error is None:
            return False
        if bound.max_kl is not None:
            return self.error <= bound.max_kl
        return self.psnr is None or self.psnr >= (bound.min_psnr or 0)

    def __str__(self) -> str:
        if not self.error:
            return "broken" if self.error is None else "identical"
        return f"KL {self.error:.3g}" if self.psnr is None else f"{self.psnr:.1f} dB"


@dataclass(frozen=True)
class Step:
    """A rule, measured together with those before it. A skipped rule has no figures."""

    rule: str
    note: str
    side: Side | None = None
    seconds_saved: Saving | None = None
    bytes_saved: Saving | None = None
    quality: Quality | None = None
    error_added: float | None = None
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    format_version: int
    created: str
    setup: Setup
    profile_name: str
    profile: dict[str, Any]
    method: str
    stock: Side
    steps: list[Step]
    optimized: Side
    seconds_saved: Saving


@dataclass(frozen=True)
class Candidate:
    rules: dict[str, dict[str, Any]]
    """By name, the options that differ from the defaults."""
    shapes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Trial:
    key: str
    """Equal for candidates that rewrite the same sites in the same way."""
    candidate: Candidate
    profiles: list[str] = field(default_factory=list)
    """The shipped or given profiles that come to this candidate."""
    failure: str | None = None
    speedup: float | None = None
    memory_bytes: int | None = None
    quality: Quality | None = None


@dataclass
class Finalist:
    key: str
    unseen: Quality | None
    """On the inputs that the search never saw."""
    rejection: str | None = None
    side: Side | None = None
    seconds_saved: Saving | None = None


@dataclass
class Search:
    format_version: int
    created: str
    setup: Setup
    bound: Tolerance
    max_memory_bytes: int | None
    trials: list[Trial] = field(default_factory=list)
    cut_short: bool = False
    """Whether the budget ended the search."""
    method: str = ""
    stock: Side | None = None
    """None until the finalists have been timed."""
    finalists: list[Finalist] = field(default_factory=list)
    winner: Candidate | None = None
    """It has no rules if stock won, and is None if not even stock fits the memory."""
    step_errors: list[float] = field(default_factory=list)
    """The RMS error of pixels if a step alone is skipped, from which schedules are calibrated."""

    def trial(self, key: str) -> Trial | None:
        return next((trial for trial in self.trials if trial.key == key), None)

    def objection(self, trial: Trial) -> str | None:
        if trial.failure or trial.quality is None:
            return trial.failure or "not measured"
        if not trial.quality.meets(self.bound):
            return "too far from stock"
        if trial.quality.skipped_steps == 0:
            return "cache_steps skipped no step"
        if trial.quality.fp8_attentions == 0:
            return "quantize_attention left every attention in 16 bits"
        return None if self.fits(trial.memory_bytes or 0) else "too much memory"

    def fits(self, memory_bytes: float) -> bool:
        return self.max_memory_bytes is None or memory_bytes <= self.max_memory_bytes


FILES: dict[type, str] = {Explanation: "explain.json", Search: "tune.json"}
Findings = TypeVar("Findings", Explanation, Search)


def save(findings: Explanation | Search, folder: Path) -> None:
    write_atomically(folder / FILES[type(findings)], to_json(findings).encode())


def read(kind: type[Findings], folder: Path, fix: str) -> Findings:
    path = folder / FILES[kind]
    try:
        return msgspec.convert(read_json(path, FORMAT_VERSION), kind)
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. {fix}") from None
