"""The section for a run."""

import base64
import os
from collections.abc import Iterator
from typing import Any

from PIL import Image

from optpipe.figures import duration
from optpipe.paths import shareable
from optpipe.report.charts import Bar, bars
from optpipe.report.markup import Markup, aside, table, tag, warnings
from optpipe.report.rows import Row, rows_to_show
from optpipe.report.verdict import verdict
from optpipe.rules.report import describe_tiers
from optpipe.runs.files import png_bytes, to_picture
from optpipe.runs.kinds import KINDS
from optpipe.runs.media.picture import Band, side_by_side
from optpipe.runs.record import Record, Run
from optpipe.tune.tables import Table, mebibytes

MAX_SIDE, MAX_CAPTION, MAX_TEXT = 1024, 2000, 20_000


def run_section(run: Run, baseline: Run | None) -> Iterator[Markup]:
    record, model = run.record, run.record.inputs.model
    weights = " (random weights)" if model.random_weights else ""
    yield tag("h2", f"{record.profile_name} on {shareable(model.source)}{weights}")
    place = f"{record.device} ({record.hardware.get('name')})"
    yield aside(f"{shareable(run.folder)}; {model.dtype}, {place}; {record.created}")
    yield from warnings([KINDS[record.kind].random_warning] * model.random_weights + record.notes)
    call = "all batches" if record.rows else "first call"
    stages = (name.removesuffix("_seconds").replace("_", " ") for name in record.timings)
    timings = (
        tag("div", tag("b", duration(seconds)), call if stage == "call" else stage)
        for stage, seconds in zip(stages, record.timings.values(), strict=True)
    )
    yield tag("div", *timings, class_="figures")
    yield from verdict(run.folder)
    if record.benchmark:
        yield from _benchmark(record.benchmark)
    if record.report:
        yield tag("h3", "Rules")
        yield _rules(record)
    if record.tiers:
        yield tag("p", f"Tiers: {describe_tiers(record.tiers)}.")

    rows, which = rows_to_show(run, baseline)
    yield tag("h3", record.kind.capitalize())
    if len(rows) < record.row_count:
        yield aside(f"The {which} {len(rows)} of {record.row_count:,} rows.")
    if baseline:
        yield aside(
            f"The baseline is {shareable(baseline.folder)} ({baseline.record.profile_name})."
        )
    elif rows[0].band or rows[0].baseline is not None:
        yield aside("The baseline is from the last `optpipe diff`: stock, unless it named a run.")
    else:
        yield aside("To compare these, add --baseline RUN, or run `optpipe diff` first.")
    if record.kind == "text":
        yield from map(_text, rows)
    elif record.kind == "video":
        yield from (_video(row, record.inputs.fps) for row in rows)
    else:
        yield tag("div", *map(_image, rows), class_="gallery")


def _benchmark(sides: dict[str, Any]) -> Iterator[Markup]:
    yield tag("h3", "Timings")
    rows, lengths = [], []
    for name, side in sides.items():
        title = "torch.compile" if name == "compile" else name
        median, speedup = duration(side["median_seconds"]), f"{side['speedup']:.2f}x"
        style = "ours" if name == "optimized" else "plain"
        lengths.append(Bar(title, 0, side["median_seconds"], style, f"{median}, {speedup}"))
        spread = " to ".join(duration(side[f"{end}_seconds"]) for end in ("min", "max"))
        peak = next(map(mebibytes, side["peak_memory_bytes"].values()), "-")
        distance = "identical" if side["identical"] else "broken"
        if not side["identical"] and side.get("psnr") is not None:
            distance = f"{side['psnr']:.1f} dB"
        if not side["identical"] and side.get("kl") is not None:
            distance = f"KL {side['kl']:.3g}"
        rows.append([title, median, spread, duration(side["first_call_seconds"]), peak, distance])
    yield bars(lengths)
    yield table(
        Table(["side", "median", "spread", "first call", "peak memory", "from stock"], rows)
    )
    yield from warnings(
        f"It differs from stock: {text}." for text in sides["optimized"]["failures"]
    )


def _rules(record: Record) -> Markup:
    rows = [
        [entry["rule"], entry["fidelity"], str(len(entry["sites"]) or "skipped"), entry["note"]]
        for entry in record.report
    ]
    return table(Table(["rule", "fidelity", "sites", "note"], rows))


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\N{HORIZONTAL ELLIPSIS}"


def _caption(row: Row) -> Markup:
    outcome = tag("b", row.verdict) if row.verdict else None
    text = _cut(row.caption, MAX_CAPTION)
    return tag("figcaption", tag("span", f"{row.number}: {text}" if text else row.number), outcome)


def _embedded(media_type: str, content: bytes) -> Markup:
    return Markup(f"data:{media_type};base64,{base64.b64encode(content).decode()}")


def _picture(image: Image.Image, name: str) -> Markup:
    small = image.copy()
    small.thumbnail((MAX_SIDE, MAX_SIDE))
    source = _embedded("image/png", png_bytes(small))
    return tag("img", src=source, alt=name, class_="coarse" if image.width < 256 else None)


def _sides(*names: str) -> Markup:
    return tag("small", *(tag("span", name) for name in names))


def _comparison(band: Band) -> list[Markup]:
    slider = tag("input", type="range", min=0, max=100, value=50, aria_label="Baseline's share")
    both = _picture(band.optimized, "optimized"), _picture(band.baseline, "baseline")
    errors = _picture(band.difference, "difference")
    return [
        tag("div", tag("div", *both, slider, class_="wipe"), _sides("baseline", "optimized")),
        tag("div", errors, tag("small", f"difference x {band.gain}")),
    ]


def _image(row: Row) -> Markup:
    if row.band is None:
        return tag("figure", _picture(to_picture(row.output[0]), "optimized"), _caption(row))
    return tag("figure", *_comparison(row.band), _caption(row), class_="pair")


def _video(row: Row, fps: int) -> Markup:
    clips = [clip for clip in (row.baseline, row.output) if clip is not None]
    content = row.video or side_by_side(clips, fps)
    switches = dict.fromkeys(("controls", "autoplay", "loop", "muted", "playsinline"), "")
    parts = [_caption(row), tag("video", src=_embedded("video/mp4", content), **switches)]
    if row.video or len(clips) > 1:
        parts.append(_sides("baseline", "optimized"))
    if row.band:
        parts.append(aside(f"The worst frame, {row.band.frame}, from before encoding:"))
        parts.append(tag("div", *_comparison(row.band), class_="pair"))
    return tag("figure", *parts, class_="video")


def _text(row: Row) -> Markup:
    """What follows the point where the two part is marked."""
    texts = {"baseline": row.baseline, "optimized": row.output}
    texts = {name: _cut(text, MAX_TEXT) for name, text in texts.items() if text is not None}
    shared = len(os.path.commonprefix(list(texts.values())))  # noqa: RUF071
    columns = (
        tag("div", tag("small", name), tag("p", text[:shared], tag("mark", text[shared:])))
        for name, text in texts.items()
    )
    return tag("figure", _caption(row), tag("div", *columns), class_="text")
