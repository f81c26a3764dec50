"""The baseline | optimized | difference picture, and the video of both sides."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from optpipe.atomic import check_creatable
from optpipe.errors import InputError
from optpipe.runs import files, spool
from optpipe.runs.media import mp4
from optpipe.runs.media.metrics import Agreement, Distance
from optpipe.runs.record import RANDOM_WEIGHTS, Outputs

FILE_NAME = "diff.png"
VIDEO_NAME = "diff-{:03}.mp4"
"""By row number."""
MAX_ROWS = 8
STRIP_FRAMES = 5
MAX_GAIN = 10_000
_MIN_SIDE, _MAX_VIDEO_SIDE, _LINE, _GAP = 256, 1280, 22, 6
_SOFTWARE = "optpipe diff"


class Pair(NamedTuple):
    """One row's frames, as each side made them."""

    number: int
    caption: str
    distance: Distance
    baseline: np.ndarray
    candidate: np.ndarray


def checked_path(out: Path | None, run_folder: Path) -> Path:
    """`--out` names a PNG file or a folder. It may replace only an earlier picture of a diff."""
    if out is None:
        return run_folder / FILE_NAME
    path = out / FILE_NAME if not out.suffix or os.path.isdir(out) else out  # noqa: PTH112
    check_creatable(path)
    if path.suffix.lower() != ".png":
        raise InputError(f"--out must be a folder or a .png file, not {out}.")
    if path.exists() and not _is_diff_picture(path):
        raise InputError(f"{path} exists and is not a diff's picture. Choose another --out.")
    return path


def _is_diff_picture(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info.get("Software") == _SOFTWARE
    except OSError:
        return False


def gain_for(largest_error: float) -> int:
    """The largest of 1, 2, 5, 10, 20... that keeps the difference from clipping."""
    gains = (digit * 10**power for power in range(5) for digit in (1, 2, 5))
    fitting = [gain for gain in gains if gain <= MAX_GAIN and 0 < gain * largest_error <= 1]
    return max(fitting, default=1)


def worst_pairs(
    baseline: Outputs, candidate: Outputs, agreement: Agreement, caption: Callable[[int], str]
) -> list[Pair]:
    """In their own order."""
    rows = agreement.rows
    worst_first = np.argsort(np.nan_to_num([row.psnr for row in rows], nan=-1), kind="stable")
    return [
        Pair(row, caption(row), rows[row], baseline.frames[row], candidate.frames[row])
        for row in sorted(worst_first[:MAX_ROWS].tolist())
    ]


def difference(baseline: np.ndarray, frame: np.ndarray, gain: int) -> Image.Image:
    with np.errstate(all="ignore"):
        errors = np.abs(spool.read(baseline) - spool.read(frame))
        if len(errors) > 3:  # An error in alpha shows in every colour.
            errors = np.maximum(errors[:3], errors[3])
        return files.to_picture(np.nan_to_num(errors * gain, nan=1))


def side_by_side(clips: Sequence[np.ndarray], fps: int) -> bytes:
    """As one video, in which they cannot fall out of step."""
    height, width = clips[0].shape[2:]
    zoom = min(_layout(height, width)[0], _MAX_VIDEO_SIDE / max(height, width))
    height, width = math.ceil(height * zoom), math.ceil(width * zoom)

    def joined(*frames: np.ndarray) -> Image.Image:
        sheet = Image.new("RGB", (len(frames) * (width + _GAP) - _GAP, height), "white")
        for index, frame in enumerate(frames):
            tile = files.to_picture(frame).resize((width, height), Image.Resampling.BOX)
            sheet.paste(tile, (index * (width + _GAP), 0))
        return sheet

    return mp4.encode(map(joined, *clips), fps)


def _strip(pair: Pair, most: int) -> list[int]:
    """Frames from the first to the last, of which the worst takes the place of its nearest."""
    worst, last = pair.distance.frame or 0, len(pair.baseline) - 1
    even = set(np.linspace(0, last, most).round().astype(int).tolist())
    return sorted(even - {min(even, key=lambda frame: abs(frame - worst))} | {worst})


def _layout(height: int, width: int) -> tuple[int, int, int]:
    """For images of this size: their zoom, and the pitch of the columns and of the rows."""
    zoom = math.ceil(_MIN_SIDE / max(height, width))
    return zoom, width * zoom + _GAP, height * zoom + _LINE


def draw(shown: list[Pair], count: int, random_weights: bool) -> bytes:
    """A PNG with a band for each image, or for each of a few frames of each video."""
    most = min(STRIP_FRAMES, 2 * MAX_ROWS // len(shown))
    bands = [(pair, frame) for pair in shown for frame in _strip(pair, most)]
    gain = gain_for(float(np.max([pair.distance.max_error for pair in shown])))
    height, width = shown[0].baseline.shape[2:]
    zoom, column, band = _layout(height, width)
    width, height = width * zoom, height * zoom

    warning = RANDOM_WEIGHTS if random_weights else ""
    omitted = f"The worst {len(shown)} of {count} rows." if count > len(shown) else ""
    footer = f"{warning} {omitted}".strip()
    size = (3 * column + _GAP, _LINE + len(bands) * band + (_LINE if footer else _GAP))
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)

    def write(x: int, y: int, text: str) -> None:
        legible = "".join(letter if letter.isprintable() else " " for letter in text)
        pen.text((_GAP + x, y + 3), legible, fill="black", font=font)

    titles = ("baseline", "optimized", f"difference x {gain}")
    for index, title in enumerate(titles):
        write(index * column, 0, title)
    labels = []
    for place, ((number, caption, distance, baseline, candidate), frame) in enumerate(bands):
        top, decibels = _LINE + place * band, distance.psnr
        verdict = "identical" if decibels == math.inf else f"{decibels:.1f} dB"
        is_worst = frame == (distance.frame or 0)
        if distance.frame is not None and is_worst:
            verdict = f"frame {frame}, the worst: {verdict}"
        elif len(baseline) > 1:
            verdict = f"frame {frame}"
        write(0, top, f"{number}: {caption[:60]} ({verdict})")
        labels.append(f"{number}:{frame}".removesuffix(":0") if is_worst else "-1")
        both = baseline[frame], candidate[frame]
        for index, tile in enumerate((*map(files.to_picture, both), difference(*both, gain))):
            zoomed = tile.resize((width, height), Image.Resampling.NEAREST)
            sheet.paste(zoomed, (_GAP + index * column, top + _LINE))
    write(0, _LINE + len(bands) * band, footer)
    title, rows = " | ".join(titles), " ".join(labels)
    return files.png_bytes(sheet, Software=_SOFTWARE, Title=title, Rows=rows, Warning=warning)


class Band(NamedTuple):
    frame: int
    baseline: Image.Image
    optimized: Image.Image
    difference: Image.Image
    gain: str


def read_bands(path: Path, height: int, width: int) -> dict[int, Band]:
    """The worst frame that `draw` drew of each row, by row number."""
    zoom, column, band = _layout(height, width)
    try:
        with Image.open(path, formats=["PNG"]) as stored:
            if stored.width != 3 * column + _GAP:
                return {}
            words = (word.partition(":") for word in stored.info.get("Rows", "").split())
            labels = [(int(number), int(frame or 0)) for number, _, frame in words]
            gain, sheet = stored.info.get("Title", "").rpartition(" ")[2], stored.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):  # All mean damage.
        return {}
    bands, tops = {}, range(2 * _LINE, sheet.height - height * zoom + 1, band)
    for (number, frame), top in zip(labels, tops, strict=False):
        lefts = range(_GAP, sheet.width, column)
        tiles = (sheet.crop((x, top, x + width * zoom, top + height * zoom)) for x in lefts)
        baseline, optimized, errors = (tile.reduce(zoom) for tile in tiles)
        bands[number] = Band(frame, baseline, optimized, errors, gain)
    return bands
