"""A run as data: the contents of run.json, and the outputs."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from optpipe.errors import InputError
from optpipe.profile import Tolerance
from optpipe.runs import spool

FORMAT_VERSION = 1
MANY_ROWS_VERSION = 2
"""Of a run of `--inputs`, and of its batches."""
VIDEO_VERSION = 3
"""Of any run of videos."""
GENERATE_ARGUMENTS_VERSION = NEWEST_VERSION = 4
"""Of a run of text with `--arg`."""
MAX_BYTES = 64 * 2**20
DAMAGE = ValueError, TypeError, OverflowError, RecursionError
RANDOM_WEIGHTS = "Random weights: the images mean nothing."


@dataclass(frozen=True)
class Trace:
    """A call's denoising steps, as [batch, steps, ...]. int16 holds the bits of bfloat16."""

    outputs: np.ndarray
    """What the scheduler was given: the denoiser's output, after guidance."""
    latents: np.ndarray
    """What it made of that."""

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    def rows(self, rows: slice) -> "Trace":
        return Trace(self.outputs[rows], self.latents[rows])

    def has_step(self, step: int, shape: Sequence[int]) -> bool:
        return step < self.outputs.shape[1] and self.outputs.shape[2:] == tuple(shape)


@dataclass(frozen=True)
class Outputs:
    frames: np.ndarray
    """float32 in 0..1, as [batch, frames, channels, height, width]. An image is one frame.

    These and a trace may be too large for memory: take their parts with `spool.read`.
    """
    latents: np.ndarray | None
    trace: Trace | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        return {"frames": self.frames} | ({} if self.latents is None else {"latents": self.latents})

    def is_finite(self) -> bool:
        pieces = chain.from_iterable(map(spool.pieces, self.arrays().values()))
        return all(np.isfinite(piece).all() for piece in pieces)

    @staticmethod
    def stacked(parts: "Sequence[Outputs]") -> "Outputs":
        def joined(batches: Iterable[np.ndarray]) -> np.ndarray:
            return spool.stack(list(chain.from_iterable(batches)))

        if len(parts) == 1:
            return parts[0]
        latents = [part.latents for part in parts if part.latents is not None]
        traces = [part.trace.arrays().values() for part in parts if part.trace]
        return Outputs(
            joined(part.frames for part in parts),
            np.concatenate(latents) if len(latents) == len(parts) else None,
            Trace(*map(joined, zip(*traces, strict=True))) if len(traces) == len(parts) else None,
        )

    def only(self, row: int) -> "Outputs":
        """It does not keep the batch in memory, nor its trace."""
        latents = None if self.latents is None else self.latents[[row]]
        return Outputs(spool.detached(self.frames[row : row + 1]), latents)


@dataclass(frozen=True)
class Rows:
    """The file that a run of many rows was made from."""

    file: str
    sha256: str
    count: int
    seed: int
    """A row that states no seed has this plus its number."""


@dataclass(frozen=True)
class Record:
    format_version: int
    kind: str
    created: str
    profile_name: str
    profile: dict[str, Any]
    tolerance: Tolerance
    """The profile's, with the defaults for the dtype filled in."""
    inputs: Any
    """Of its kind's `inputs_class`."""
    versions: dict[str, str | None]
    hardware: dict[str, Any]
    toggles: dict[str, bool]
    report: list[dict[str, Any]]
    stats: dict[str, Any]
    timings: dict[str, float]
    benchmark: dict[str, Any] | None
    notes: list[str]
    cache: str | None = None
    """With `cache_static_model`: "hit" if it had every graph, and otherwise "miss"."""
    texts: list[str] | None = None
    """What a language model wrote."""
    rows: Rows | None = None
    """Set in a run of many rows, whose outputs are in its batches."""
    first_row: int | None = None
    """Set in such a batch."""
    lines: list[int] | None = None
    """Where each row of that batch starts in the file."""
    tiers: dict[str, str] | None = None
    """By network."""

    @property
    def device(self) -> str:
        return str(self.hardware.get("device", "cpu"))

    @property
    def row_count(self) -> int:
        return self.rows.count if self.rows else self.inputs.batch

    @property
    def is_partly_timed(self) -> bool:
        """Whether it has rows beyond the batch that a benchmark times and compares."""
        return self.row_count > self.inputs.batch

    @property
    def is_judged_by_step(self) -> bool:
        """Whether its images may differ from stock's by rounding, and by nothing else."""
        written = msgspec.convert(self.profile.get("tolerance") or {}, Tolerance)
        is_lossy = any(
            rule.get("fidelity") == "lossy" and rule.get("sites") for rule in self.report
        )
        return self.kind != "text" and not (is_lossy or written.limits_images)


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Record
    outputs: Any
    """`Outputs` or `TextOutputs`. Of a run of many rows, these and the record's inputs and texts
    are only the first batch's: `open_batches` gives them all."""
    second: "Run | None" = None
    """The gate's second request, whose outputs are not saved."""


def json_safe(value: Any) -> Any:
    """Plain data. JSON has no NaN or infinity, so they become null."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def to_json(value: Any) -> str:
    return json.dumps(json_safe(value), indent=2, allow_nan=False) + "\n"


def read_json(path: Path, newest_version: int) -> dict[str, Any]:
    """What `to_json` wrote, ready for `msgspec.convert`. Both raise one of DAMAGE on damage."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    # msgspec's own parser refuses the lone surrogates that a file's name can hold.
    data = json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
    version = msgspec.convert(data, dict[str, Any]).get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError("it has no valid format_version")
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this optpipe reads up to {newest_version}. "
            "Upgrade optpipe."
        )
    return data


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
