"""Choosing the rows of a run to show, and finding each one's baseline."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from optpipe.measure.metrics import psnr
from optpipe.report.verdict import baseline_texts
from optpipe.runs.files import to_picture
from optpipe.runs.folder import open_batches
from optpipe.runs.media import picture
from optpipe.runs.record import Run
from optpipe.tune.records import Quality

MAX_ROWS = 12


@dataclass(frozen=True)
class Row:
    number: int
    caption: str
    output: Any
    """A CHW array, or a text."""
    baseline: Any = None
    difference: Image.Image | None = None
    gain: str = ""
    """By how much `difference` is brightened."""
    verdict: str = ""


def _rows(run: Run) -> Iterator[Row]:
    for batch in open_batches(run):
        record = batch.record
        outputs: Any = record.texts if record.kind == "text" else batch.outputs.images
        for index, output in enumerate(outputs):
            yield Row((record.first_row or 0) + index, record.inputs.caption(index), output)


def rows_to_show(run: Run, baseline: Run | None) -> tuple[list[Row], str]:
    """At most MAX_ROWS, and which they are."""
    if baseline:
        pairs = zip(_rows(run), _rows(baseline), strict=True)
        return _worst(replace(mine, baseline=theirs.output) for mine, theirs in pairs), "worst"
    if stored := (_texts_of_diff if run.record.kind == "text" else _images_of_diff)(run):
        return stored, "worst"
    return list(islice(_rows(run), MAX_ROWS)), "first"


def _worst(rows: Iterable[Row]) -> list[Row]:
    worst = heapq.nlargest(MAX_ROWS, rows, key=_severity)
    return [_compared(row) for row in sorted(worst, key=lambda row: row.number)]


def _severity(row: Row) -> float:
    if isinstance(row.output, str):
        return float(row.output != row.baseline)
    with np.errstate(all="ignore"):
        decibels = psnr(row.baseline, row.output)
    return math.inf if math.isnan(decibels) else -decibels


def _compared(row: Row) -> Row:
    if isinstance(row.output, str):
        return replace(row, verdict="differs" if _severity(row) else "identical")
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(row.output - row.baseline), nan=1, posinf=1)
    gain, decibels = picture.gain_for(float(errors.max())), -_severity(row)
    quality = Quality(None if decibels == -math.inf else 10 ** (-decibels / 20), decibels)
    return replace(row, difference=to_picture(errors * gain), gain=str(gain), verdict=str(quality))


def _images_of_diff(run: Run) -> list[Row]:
    """`diff` stores a baseline only in its picture. A strip counts if it shows our image."""
    strips = picture.read_strips(run.folder / picture.FILE_NAME, *run.outputs.images.shape[2:])
    rows = []
    for row in islice(_rows(run), max(strips, default=-1) + 1):
        strip = strips.get(row.number)
        if strip and strip.optimized.tobytes() == to_picture(row.output).convert("RGB").tobytes():
            pixels = np.asarray(strip.baseline).transpose(2, 0, 1) / 255
            rows.append(replace(row, baseline=pixels, difference=strip.difference, gain=strip.gain))
    return rows


def _texts_of_diff(run: Run) -> list[Row]:
    texts = baseline_texts(run.folder)
    rows = islice(_rows(run), max(texts, default=-1) + 1)
    return _worst(replace(row, baseline=texts[row.number]) for row in rows if row.number in texts)
