"""What `optpipe run` prints."""

import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from optpipe import figures
from optpipe.cli import terminal
from optpipe.cli.diff_view import VIEWS, show_diff
from optpipe.cli.terminal import count
from optpipe.measure.rounds import speedup
from optpipe.rules.report import NO_SITE, describe_tiers
from optpipe.runs.gate import Gate
from optpipe.runs.kinds import KINDS
from optpipe.runs.record import Record, Run, json_safe, to_json

_TITLES = {"compile": "torch.compile"}


def show_json(run: Run, gate: Gate | None) -> None:
    verdict = {"gate": gate} if gate else {}
    sys.stdout.write(to_json({"folder": run.folder, **json_safe(run.record), **verdict}))
    for note in run.record.notes:
        terminal.warn(note, stderr=True)


def show_run(run: Run, suggest_diff: bool) -> None:
    record = run.record
    if not record.rows:
        VIEWS[record.kind].show_outputs(record)
    _show_setup(record)
    _show_rules(record)
    timings = {name: figures.duration(seconds) for name, seconds in record.timings.items()}
    terminal.say(
        "Loaded in {load_seconds}, optimized in {optimize_seconds}, "
        "{calls} in {call_seconds}.".format(
            calls="generated" if record.rows else "first call", **timings
        )
    )
    if record.benchmark:
        _show_benchmark(record.benchmark, VIEWS[record.kind], _compared(run))
    folder = terminal.short_path(run.folder)
    saved = count(record.row_count, KINDS[record.kind].noun)
    terminal.say(f"Saved {saved} in {folder}", "bold")
    if suggest_diff and (record.rows or not record.benchmark):
        terminal.say(f"Compare with stock: optpipe diff {shlex.quote(folder)}", "dim")
    for note in record.notes:
        terminal.warn(note)


def _compared(run: Run) -> str:
    return "first batch's outputs" if run.record.is_partly_timed else "outputs"


def show_gate(gate: Gate, run: Run) -> None:
    if gate.diff:
        show_diff(gate.diff)
    for note in gate.notes:
        terminal.warn(note)
    if gate.second and not gate.second.failures:
        terminal.say(f"A second request, with seed {gate.second.seed}, agrees with stock.")
    if not gate.passed:
        terminal.say(f"\nThe gate is missed: {'; '.join(gate.failures)}.", "bold red")
    elif gate.min_speedup is not None:
        speed = f"{gate.speedup:.2f}x as fast as stock, where {gate.min_speedup:g}x is asked"
        compared = "outputs" if gate.diff else _compared(run)
        terminal.say(f"\nThe gate is passed: {speed}, and the {compared} agree.", "bold green")
    elif gate.strict:
        terminal.say("\nThe gate is passed, with no fallback.", "bold green")


def _show_setup(record: Record) -> None:
    inputs, model = record.inputs, record.inputs.model
    layers = f", {count(model.layers, 'layer')}" if model.layers else ""
    weights = f" (random weights{layers})" if model.random_weights else ""
    terminal.say(
        f"\n{record.profile_name} on {model.source}{weights}: {model.dtype}, "
        f"{record.device} ({record.hardware['name']})",
        "bold",
    )
    for lora in model.loras or ():
        terminal.say(f"LoRA {terminal.short_path(Path(lora.path))} at scale {lora.scale:g}")
    if record.rows:
        terminal.say(f"{count(record.rows.count, 'row')} of {record.rows.file}. The first batch:")
    terminal.say(f"{VIEWS[record.kind].request(inputs)}\n")


def _show_rules(record: Record) -> None:
    if not record.report:
        terminal.say("The profile has no rules.\n")
        return
    rows = []
    absent = [entry["rule"] for entry in record.report if entry["note"].endswith(NO_SITE)]
    for entry in record.report:
        if entry["rule"] in absent:
            continue
        applied = entry["status"] == "applied"
        result = count(len(entry["sites"]), "site") if applied else entry["status"]
        rows.append([entry["rule"], result, entry["note"]])
    if rows:
        terminal.table(["rule", "result", "note"], rows)
    if absent:
        terminal.say(f"{NO_SITE.capitalize()}: {', '.join(absent)}.", "dim")
    if record.tiers:
        terminal.say(f"Tiers: {describe_tiers(record.tiers)}.")
    stats = record.stats
    terminal.say(
        f"\n{count(stats['captures'], 'capture')}, {count(stats['compiles'], 'compile')}, "
        f"{count(stats['fallbacks'], 'fallback')}."
    )
    if record.cache:
        terminal.say(f"Static model cache: {record.cache}.")
    for reason, times in stats["reasons"].items():
        terminal.say(f"  {count(times, 'fallback')}: {reason}")


def _column(side: dict[str, Any], view: ModuleType) -> dict[str, str]:
    memory = side["peak_memory_bytes"]
    return {
        f"median of {len(side['seconds'])}": figures.duration(side["median_seconds"]),
        "spread": " - ".join(figures.duration(side[f"{end}_seconds"]) for end in ("min", "max")),
        "speed-up": f"{side['speedup']:.2f}x",
        "first call": figures.duration(side["first_call_seconds"]),
        **{f"peak {kind}": f"{size / 2**20:,.0f} MiB" for kind, size in memory.items()},
        **view.benchmark_cells(side),
    }


def speed_verdict(optimized: dict[str, Any], rival: dict[str, Any], name: str) -> str:
    ratio = rival["median_seconds"] / optimized["median_seconds"]
    outcome = f"{ratio:.2f}x as fast as" if ratio >= 1 else f"{1 / ratio:.2f}x SLOWER than"
    if outcome.startswith("1.00x"):
        outcome = "about as fast as"
    _, is_noise = speedup(rival["seconds"], optimized["seconds"])
    return f"Optimized is {outcome} {name}{', which is within noise' if is_noise else ''}."


def _show_benchmark(sides: dict[str, Any], view: ModuleType, compared: str) -> None:
    columns = [_column(side, view) for side in sides.values()]
    terminal.say()
    terminal.table(
        ["", *(_TITLES.get(name, name) for name in sides)],
        ([figure, *(column.get(figure, "-") for column in columns)] for figure in columns[0]),
    )
    terminal.say()
    optimized = sides["optimized"]
    for name, rival in sides.items():
        if rival is not optimized:
            style = "green" if optimized["speedup"] >= rival["speedup"] else "yellow"
            terminal.say(speed_verdict(optimized, rival, _TITLES.get(name, name)), style)
    if optimized["failures"]:
        terminal.say(
            f"The {compared} differ from stock: {'; '.join(optimized['failures'])}.", "red"
        )
    else:
        terminal.say(f"The {compared} agree with stock.", "green")
