"""What the latest diff of a run found."""

import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from optpipe.errors import first_line
from optpipe.evidence.records import MAX_BYTES
from optpipe.evidence.tables import Table
from optpipe.profile import Tolerance
from optpipe.report.markup import Markup, table, tag, warnings
from optpipe.runs.diff import FILE_NAME, FORMAT_VERSION
from optpipe.runs.record import from_data

_DAMAGE = OSError, ValueError, TypeError, OverflowError, RecursionError


@dataclass(frozen=True)
class _Many:
    numbers: list[int]


@dataclass(frozen=True)
class _Saved:
    kind: str
    baseline: str | None
    passed: bool
    identical: bool
    failures: list[str]
    tolerance: Tolerance
    worst: dict[str, float | None]
    baseline_texts: list[str] | None
    many: _Many | None


def verdict(folder: Path) -> list[Markup]:
    path = folder / FILE_NAME
    if not path.is_file():
        return []
    try:
        saved = _read(path)
    except _DAMAGE as error:
        return warnings([f"Cannot read {path}: {first_line(error)}. Run `optpipe diff` again."])
    words = f"Failed: {'; '.join(saved.failures)}."
    if saved.passed:
        how = "are identical" if saved.identical else "agree within the tolerance"
        words = f"Passed: the outputs {how}."
    return [
        tag("h3", f"Diff against {saved.baseline or 'stock'}"),
        tag("p", words, class_=None if saved.passed else "warning"),
        table(Table(["measure", "worst row", "tolerance"], _measures(saved))),
    ]


def baseline_texts(folder: Path) -> dict[int, str]:
    """By row number. Of many rows, only the worst are there."""
    try:
        saved = _read(folder / FILE_NAME)
    except _DAMAGE:  # The verdict says so.
        return {}
    numbers = saved.many.numbers if saved.many else count()
    return dict(zip(numbers, saved.baseline_texts or (), strict=False))


def _read(path: Path) -> _Saved:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    data = json.loads(path.read_bytes())
    if not isinstance(data, dict) or data.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"it is not of format version {FORMAT_VERSION}")
    return from_data(_Saved, data)


def _measures(saved: _Saved) -> list[list[str]]:
    def row(name: str, key: str, form: str, side: str, limit: float | None) -> list[str]:
        value = saved.worst.get(key)  # None where it is not finite.
        unknown = "identical" if saved.identical else "-"
        bound = "-" if limit is None else f"{side} {form.format(limit)}"
        return [name, unknown if value is None else form.format(value), bound]

    limits = saved.tolerance
    if saved.kind == "text":
        return [
            row("KL", "kl", "{:.3g}", "at most", limits.max_kl),
            row("top-1", "top1", "{:.2%}", "at least", limits.min_top1),
        ]
    return [
        row("PSNR", "psnr", "{:.1f} dB", "at least", limits.min_psnr),
        row("latent error", "latent_error", "{:.3g}", "at most", limits.max_relative_error),
    ]
