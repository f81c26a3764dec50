"""What `run` and `diff` print about text. image_view has the same functions."""

import os
import sys
from typing import Any

from optpipe import figures
from optpipe.cli import terminal
from optpipe.cli.terminal import count
from optpipe.profile import Tolerance
from optpipe.runs.arguments import spell_arguments
from optpipe.runs.diff import Diff
from optpipe.runs.record import Record
from optpipe.runs.text.inputs import TextInputs
from optpipe.runs.text.metrics import TextDistance

MEASURES = ["first differing token", "top-1", "near-ties", "KL", "perplexity"]
_EXCERPT = 30


def request(inputs: TextInputs) -> str:
    longest = count(max(map(len, inputs.prompt_tokens)), "prompt token")
    sampled = f"temperature {inputs.temperature:g}, seed {inputs.seed}"
    choice = sampled if inputs.temperature else "greedy"
    length = f"up to {count(inputs.max_new_tokens, 'new token')}"
    return ", ".join([longest, length, choice, *spell_arguments(inputs.arguments or {})])


def show_outputs(record: Record) -> None:
    """The first row was streamed. A benchmark's text is only saved."""
    if record.benchmark:
        return
    for row, text in enumerate((record.texts or [])[1:], start=1):
        terminal.say(f"\n{row}: {' '.join(record.inputs.caption(row).split())[:70]}", "bold")
        terminal.stream_to(sys.stdout)(f"{text}\n")


def benchmark_cells(side: dict[str, Any]) -> dict[str, str]:
    pace, traffic, share = (
        side[name] for name in ("tokens_per_second", "bytes_per_second", "bandwidth_share")
    )
    unknown = "peak unknown" if traffic else "-"
    return {
        "first token": figures.duration(side["first_token_seconds"]),
        "tokens a second": f"{pace:,.1f}" if pace else "-",
        "memory read": f"{traffic / 1e9:,.1f} GB/s" if traffic else "-",
        "share of bandwidth": f"{share:.0%}" if share else unknown,
        "top-1": figures.percent(side["top1"]),
        "KL": figures.error(side["kl"]),
    }


def cells(distance: TextDistance) -> list[str]:
    return [
        "none" if distance.first_difference is None else str(distance.first_difference),
        figures.percent(distance.top1),
        str(distance.near_ties),
        figures.error(distance.kl),
        figures.percent(distance.perplexity_change, "+"),
    ]


def tolerance_cells(limits: Tolerance) -> list[str]:
    return ["", f">= {figures.percent(limits.min_top1)}", "", f"<= {limits.max_kl:g}", ""]


def show_difference(diff: Diff) -> None:
    """Where the texts part first."""
    steps = [distance.first_difference for distance in diff.rows]
    step = min((step for step in steps if step is not None), default=None)
    if step is None or not (diff.baseline_texts and diff.texts):
        return
    row = steps.index(step)
    texts = diff.baseline_texts[row], diff.texts[row]
    shared = len(os.path.commonprefix(texts))  # noqa: RUF071
    terminal.say(f"Row {diff.row_name(row)} parts from the baseline at new token {step}:")
    for title, text in zip(("baseline", "optimized"), texts, strict=True):
        terminal.say(f"  {title:10}{text[max(0, shared - _EXCERPT) : shared + _EXCERPT]!r}")
