"""Findings as rows of words, for the terminal and for the report alike."""

from typing import NamedTuple

from optpipe.figures import duration
from optpipe.measure.rounds import Saving
from optpipe.tune.candidates import describe, title
from optpipe.tune.records import Explanation, Search


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


def mebibytes(size: float) -> str:
    return f"{size / 2**20:z,.1f} MiB"


def ratio(before: float, after: float) -> str:
    return f"{before / after:.2f}x" if after > 0 else "-"


def _marked(text: str, saving: Saving) -> str:
    return f"{text} (noise)" if saving.within_noise and saving.amount else text


def steps_table(found: Explanation) -> Table:
    error = "KL added" if found.setup.kind == "text" else "RMS error added"
    headers = ["rule", "time", "time saved", "memory", "memory saved", "from stock", error]
    stock = found.stock
    rows = [["stock", duration(stock.seconds), "", mebibytes(stock.memory_bytes), "", "", ""]]
    for step in found.steps:
        if not (step.side and step.seconds_saved and step.bytes_saved):
            rows.append([f"+ {step.rule}", "skipped", "", "", "", "", ""])
            continue
        row = [
            f"+ {step.rule}",
            duration(step.side.seconds),
            _marked(duration(step.seconds_saved.amount), step.seconds_saved),
            mebibytes(step.side.memory_bytes),
            _marked(mebibytes(step.bytes_saved.amount), step.bytes_saved),
            f"{step.quality}{' (fails)' if step.failures else ''}",
            "-" if step.error_added is None else f"{step.error_added:.2g}",
        ]
        rows.append(row)
    return Table(headers, rows)


def explanation_verdict(found: Explanation) -> str:
    stock, optimized = found.stock.seconds, found.optimized.seconds
    if not any(step.side for step in found.steps):
        return f"No rule of {found.profile_name} changes this model."
    outcome = f"{ratio(stock, optimized)} as fast as"
    if optimized > stock and ratio(optimized, stock) != "1.00x":
        outcome = f"{ratio(optimized, stock)} SLOWER than"
    noise = ", which is within noise" if found.seconds_saved.within_noise else ""
    return f"{found.profile_name} is {outcome} stock{noise}."


def bound_text(search: Search) -> str:
    bound, memory = search.bound, search.max_memory_bytes
    quality = f"at least {bound.min_psnr or 0:g} dB"
    if bound.max_kl is not None:
        quality = f"a KL divergence of at most {bound.max_kl:g}"
    return quality + ("" if memory is None else f", in at most {mebibytes(memory)}")


def finalists_table(search: Search) -> Table:
    headers = ["finalist", "time", "speed-up", "memory", "searched", "unseen", "result"]
    stock, rows = search.stock, []
    if stock is None:
        return Table(headers, [])
    for finalist in sorted(search.finalists, key=lambda f: f.side.seconds if f.side else 1e99):
        if (trial := search.trial(finalist.key)) is None:
            continue
        figures = ["-", "-", "-"]
        if side := finalist.side:
            speedup = ratio(stock.seconds, side.seconds)
            figures = [duration(side.seconds), speedup, mebibytes(side.memory_bytes)]
        result = finalist.rejection or ("winner" if trial.candidate == search.winner else "")
        qualities = [str(trial.quality), str(finalist.unseen or "-")]
        rows.append([title(trial, search.trials), *figures, *qualities, result])
    result = "winner" if search.winner and not search.winner.rules else ""
    figures = [duration(stock.seconds), "1.00x", mebibytes(stock.memory_bytes)]
    return Table(headers, [*rows, ["stock", *figures, "", "", result]])


def trials_table(search: Search) -> Table:
    rows = [
        [
            f"{number}. {title(trial, search.trials)}",
            f"{trial.speedup:.2f}x" if trial.speedup else "-",
            mebibytes(trial.memory_bytes) if trial.memory_bytes else "-",
            str(trial.quality or "-"),
            search.objection(trial) or "",
        ]
        for number, trial in enumerate(search.trials, 1)
    ]
    return Table(["candidate", "speed-up", "memory", "from stock", "result"], rows)


def search_verdict(search: Search) -> str:
    if search.stock is None:
        return "This search has not finished. The same command resumes it."
    if search.cut_short and not search.trials:
        return "The budget ended before any candidate was measured."
    if search.winner is None:
        return "Stock needs too much memory, and nothing within the limits is clearly faster."
    if not search.winner.rules:
        return (
            "Nothing within the limits is clearly faster than stock, so the profile has no rules."
        )
    return f"The winner: {describe(search.winner)}."
