"""The table of `optpipe bench`, as Markdown to post. It names no folder of the machine."""

import re
from collections.abc import Iterator
from typing import Any

from optpipe import figures
from optpipe.measure.rounds import speedup
from optpipe.paths import shareable, without_folders
from optpipe.runs.record import Record
from optpipe.tune.lineup import COMPILE, Lineup
from optpipe.tune.records import RANDOM_WEIGHTS
from optpipe.tune.tables import mebibytes

Side = dict[str, Any]
"""As run.json's `benchmark` has it."""
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#@$!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def escape(text: object) -> str:
    """On one line, with no markup, link or mention."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    return _MARKUP.sub(r"\\\g<0>", shown)


def bench_page(lineup: Lineup, command: str) -> str:
    """`command` is one line."""
    first = lineup.records[0]
    model = first.inputs.model
    weights = " (random weights)" if model.random_weights else ""
    blocks = [
        f"### {escape(shareable(model.source))}{weights} on {escape(_machine(first))}",
        escape(f"{model.dtype}, {_call(first)}."),
        *[f"**{RANDOM_WEIGHTS}**"] * model.random_weights,
        _table(list(_rows(lineup))),
        "\n".join(f"- {escape(without_folders(note))}" for note in dict.fromkeys(_notes(lineup))),
        escape(", ".join(f"{name} {v}" for name, v in first.versions.items() if v) + "."),
        f"```sh\n{command}\n```",
    ]
    return "\n\n".join(blocks) + "\n"


def _machine(record: Record) -> str:
    name, threads = record.hardware["name"], record.hardware["threads"]
    if record.device.startswith("cuda"):
        return name
    plural = "" if threads == 1 else "s"
    return f"{record.device.upper()} ({name}, {threads} thread{plural})"


def _call(record: Record) -> str:
    """What decides how long it takes."""
    inputs = record.inputs
    facts = {"batch": inputs.batch, "layers": inputs.model.layers}
    if record.kind == "text":
        facts["prompt tokens"] = max(map(len, inputs.prompt_tokens))
        facts["new tokens"] = inputs.max_new_tokens
    else:
        facts["size"] = "{}x{}".format(*inputs.size) if type(inputs.size) is list else inputs.size
        facts |= {name: getattr(inputs, name) for name in ("frames", "steps", "guidance")}
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)


def _sides(record: Record) -> dict[str, Side]:
    assert record.benchmark
    return record.benchmark


def _rows(lineup: Lineup) -> Iterator[dict[str, str]]:
    """Every ratio is to the times in the table, which are the first run's."""
    rivals = _sides(lineup.records[0])
    stock, compiled = rivals["stock"], rivals.get("compile")

    def row(name: str, side: Side, quality: dict[str, str]) -> dict[str, str]:
        cells = {"": name, "time": figures.duration(side["median_seconds"])}
        cells["speed-up"] = _ratio(stock, side)
        if compiled:
            cells[f"over {COMPILE}"] = _ratio(compiled, side)
        if "tokens_per_second" in side:
            pace = side["tokens_per_second"]
            cells["tokens a second"] = f"{pace:,.1f}" if pace else "-"
        cells["first call"] = figures.duration(side["first_call_seconds"])
        cells["peak memory"] = next(map(mebibytes, side["peak_memory_bytes"].values()), "-")
        return cells | quality

    yield row("stock", stock, {})
    if compiled:
        yield row(COMPILE, compiled, _distance(compiled))
    for record in lineup.records:
        side = _sides(record)["optimized"]
        verdict = {"tolerance": "FAILED" if side["failures"] else "passed"}
        yield row(record.profile_name, side, _distance(side) | verdict)
    yield from ({"": name, "time": "did not run"} for name in lineup.unmeasured)


def _ratio(rival: Side, side: Side) -> str:
    is_noise = side is not rival and speedup(rival["seconds"], side["seconds"])[1]
    return f"{rival['median_seconds'] / side['median_seconds']:.2f}x{' (noise)' * is_noise}"


def _distance(side: Side) -> dict[str, str]:
    """run.json has null for NaN, and for the infinite PSNR of equal pictures."""
    if "kl" in side:
        kl = "NaN" if side["kl"] is None else figures.error(side["kl"])
        return {"KL": kl, "top-1": figures.percent(side["top1"])}
    if side["psnr"] is not None:
        return {"PSNR": figures.decibels(side["psnr"])}
    return {"PSNR": "NaN" if any("NaN" in text for text in side["failures"]) else "identical"}


def _table(rows: list[dict[str, str]]) -> str:
    headers = list(dict.fromkeys(header for row in rows for header in row))
    cells = [headers, *([escape(row.get(header, "")) for header in headers] for row in rows)]
    first, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    padded = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _notes(lineup: Lineup) -> Iterator[str]:
    first = lineup.records[0]
    rivals = _sides(first)
    calls = len(rivals["stock"]["seconds"])
    yield (
        f"A time is {f'the median of {calls} calls' if calls > 1 else 'of one call'}, and a ratio "
        "that fails a sign test is noise. A first call includes optimizing, and any compiling that "
        "was not cached. Quality is the distance from stock, on the worst row of this batch."
    )
    if first.kind == "text":
        yield "Tokens a second are of the whole batch, after the first token."
    if "resident" in rivals["stock"]["peak_memory_bytes"]:
        yield "Memory is the whole process's, and may include some left from the rows before."
    if "compile" in rivals:
        mode = "reduce-overhead" if first.device.startswith("cuda") else "default"
        scope = "the denoiser and the VAE's decoder"
        scope = "transformers' static cache" if first.kind == "text" else scope
        yield f"{COMPILE}: {mode} mode, with {scope}."
    for record in lineup.records:
        name = record.profile_name
        applied = [entry["rule"] for entry in record.report if entry["status"] == "applied"]
        yield f"{name} applied {', '.join(applied) or 'no rule'}."
        yield from (f"{name} took a slower path: {why}." for why in record.stats["reasons"])
        yield from (f"{name} failed: {why}." for why in _sides(record)["optimized"]["failures"])
    if not first.toggles["triton"]:
        yield "INFERENCE_OPTIMIZE_TRITON was off."
    notes = (note for record in lineup.records for note in record.notes)
    yield from (note for note in notes if not note.startswith("Random weights"))
