"""How far a profile's images are from stock's: python scripts/measure_quality.py"""

import argparse
from dataclasses import replace

import numpy as np

import optpipe
from optpipe.profile import load_profile
from optpipe.runs.calling import Caller
from optpipe.runs.execute import prepare
from optpipe.runs.metrics import compare
from optpipe.runs.request import Request


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare a profile with stock on many images.")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--profile", default="dit_turbo")
    parser.add_argument("--dtype")
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--labels", type=int, default=20, help="The first so many classes.")
    parser.add_argument("--seeds", type=int, default=10, help="Images of each class.")
    options = parser.parse_args()

    profile = load_profile(options.profile)
    request = Request(
        model=options.model,
        dtype=options.dtype,
        device=options.device,
        steps=options.steps,
        labels=tuple(map(str, range(options.labels))),
    )
    first = prepare(request, profile)
    first.pipe.set_progress_bar_config(disable=True)
    callers = [Caller(first.pipe, replace(first.inputs, seed=n)) for n in range(options.seeds)]
    stock = [caller.record()[0] for caller in callers]
    print(optpipe.optimize(first.pipe, profile, keep_originals=False).report)
    rows = [
        row
        for caller, expected in zip(callers, stock, strict=True)
        for row in compare(expected, caller.record()[0]).rows
    ]

    print(f"\n{len(rows)} images from {options.model}, {first.inputs.model.dtype}, {first.device}")
    print(f"{'':14}{'median':>10}{'1 in 20':>10}{'worst':>10}")
    for title, values, percentiles in (
        ("PSNR, dB", [row.psnr for row in rows], (50, 5, 0)),
        ("SSIM", [row.ssim for row in rows], (50, 5, 0)),
        ("latent error", [row.latent_error or 0 for row in rows], (50, 95, 100)),
    ):
        figures = np.percentile(values, percentiles, method="nearest")
        print(f"{title:14}" + "".join(f"{figure:10.4g}" for figure in figures))


if __name__ == "__main__":
    main()
