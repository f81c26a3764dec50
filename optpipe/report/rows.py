"""Choosing the rows of a run to show, and finding each one's baseline."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from optpipe.report.verdict import baseline_texts
from optpipe.runs.files import to_picture
from optpipe.runs.folder import open_batches
from optpipe.runs.media import mp4, picture
from optpipe.runs.media.metrics import clip_distance
from optpipe.runs.record import Run
from optpipe.tune.records import Quality

MAX_ROWS = 12


@dataclass(frozen=True)
class Row:
    number: int
    caption: str
    output: Any
    """Frames, or a text."""
    baseline: Any = None
    band: picture.Band | None = None
    """The worst frame, as each side made it."""
    video: bytes | None = None
    """Of both sides, from a diff."""
    verdict: str = ""


def _rows(run: Run) -> Iterator[Row]:
    for batch in open_batches(run):
        record = batch.record
        outputs: Any = record.texts if record.kind == "text" else batch.outputs.frames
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
    decibels = clip_distance(row.baseline, row.output, with_ssim=False).psnr
    return math.inf if math.isnan(decibels) else -decibels


def _compared(row: Row) -> Row:
    if isinstance(row.output, str):
        return replace(row, verdict="differs" if _severity(row) else "identical")
    found = clip_distance(row.baseline, row.output, with_ssim=False)
    gain, frame = picture.gain_for(found.max_error), found.frame or 0
    both = row.baseline[frame], row.output[frame]
    baseline, optimized = map(to_picture, both)
    band = picture.Band(frame, baseline, optimized, picture.difference(*both, gain), str(gain))
    quality = Quality(10 ** (-found.psnr / 20) if found.psnr > -math.inf else None, found.psnr)
    return replace(row, band=band, verdict=str(quality))


def _images_of_diff(run: Run) -> list[Row]:
    """`diff` stores a baseline only in its picture and videos. A band counts if it shows ours."""
    bands = picture.read_bands(run.folder / picture.FILE_NAME, *run.outputs.frames.shape[3:])
    rows = []
    for row in islice(_rows(run), max(bands, default=-1) + 1):
        band = bands.get(row.number)
        if not (band and 0 <= band.frame < len(row.output)):
            continue
        if band.optimized.tobytes() == to_picture(row.output[band.frame]).convert("RGB").tobytes():
            path = run.folder / picture.VIDEO_NAME.format(row.number)
            video = path.read_bytes() if path.is_file() else b""
            rows.append(replace(row, band=band, video=video if mp4.is_whole(video) else None))
    return rows


def _texts_of_diff(run: Run) -> list[Row]:
    texts = baseline_texts(run.folder)
    rows = islice(_rows(run), max(texts, default=-1) + 1)
    return _worst(replace(row, baseline=texts[row.number]) for row in rows if row.number in texts)
