"""Speed against quality of step caching, on the demo model: python scripts/measure_caching.py"""

import argparse
import copy
from dataclasses import replace
from statistics import median
from typing import Any

import optpipe
from optpipe.profile import load_profile
from optpipe.runs.execute import prepare
from optpipe.runs.media.calling import Caller
from optpipe.runs.media.metrics import compare
from optpipe.runs.request import Request

SETTINGS = [{"interval": 2}, {"interval": 3}, {"threshold": 0.1}, {"threshold": 0.2}]
PROFILES: dict[str, Any] = {
    "auto": "auto",
    **{str(s): {"extends": "auto", "rules": [{"cache_steps": s}]} for s in SETTINGS},
    "turbo": "turbo",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="Calls, of 20 images each.")
    seeds = range(parser.parse_args().seeds)

    request = Request(model="demo", steps=25, labels=tuple(map(str, range(20))))
    stock = prepare(request, load_profile("auto"))
    stock.pipe.set_progress_bar_config(disable=True)
    inputs = [replace(stock.inputs, seed=seed) for seed in seeds]
    expected = [Caller(stock.pipe, each).record()[0] for each in inputs]
    print(f"{20 * len(seeds)} images, {stock.inputs.model.dtype}, {stock.device}")
    print(f"{'':20}{'skipped':>9}{'ms':>9}{'median dB':>11}{'worst dB':>10}{'worst latent':>14}")
    for title, profile in PROFILES.items():
        pipe = copy.deepcopy(stock.pipe)
        applied = optpipe.optimize(pipe, profile)
        callers = [Caller(pipe, each) for each in inputs]
        pairs = zip(expected, callers, strict=True)
        rows = [row for wanted, caller in pairs for row in compare(wanted, caller.record()[0]).rows]
        seconds = median(caller.time() for caller in callers[:3])
        notes = [entry.note for entry in applied.report if entry.rule == "cache_steps"]
        skipped, psnr = notes[0].split()[-4] if notes else "0", [row.psnr for row in rows]
        print(
            f"{title:20}{skipped:>9}{seconds * 1e3:9.1f}{median(psnr):11.1f}{min(psnr):10.1f}"
            f"{max(row.latent_error or 0 for row in rows):14.3f}"
        )


if __name__ == "__main__":
    main()
