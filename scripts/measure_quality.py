"""How far a profile's images are from stock's, and its verdict on each.

python scripts/measure_quality.py
"""

import argparse
from dataclasses import replace
from unittest.mock import patch

import numpy as np

import optpipe
from optpipe.profile import load_profile
from optpipe.runs.execute import prepare
from optpipe.runs.media.calling import Caller
from optpipe.runs.media.metrics import compare
from optpipe.runs.media.rounding import baseline_for
from optpipe.runs.request import Request
from optpipe.transforms.quantize import int4


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare a profile with stock on many images.")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--profile", default="dit_turbo")
    parser.add_argument("--dtype")
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--labels", type=int, default=20, help="The first so many classes.")
    parser.add_argument("--seeds", type=int, default=10, help="Images of each class.")
    parser.add_argument("--prompts", nargs="+", default=(), help="In place of classes.")
    parser.add_argument("--format", help="Quantize the stock model to this, in place of a profile.")
    parser.add_argument("--plain-rounding", action="store_true", help="For int4.")
    options = parser.parse_args()

    quantized = {"rules": [{"quantize": {"format": options.format}}]}
    profile = load_profile(quantized if options.format else options.profile)
    request = Request(
        model=options.model,
        dtype=options.dtype,
        device=options.device,
        steps=options.steps,
        labels=() if options.prompts else tuple(map(str, range(options.labels))),
        prompts=tuple(options.prompts),
        benchmark=True,  # It hides the progress bar.
    )
    optimized = prepare(request, profile)
    calls = [replace(optimized.inputs, seed=seed) for seed in range(options.seeds)]
    with patch.object(int4, "fit", int4.plain_rounding if options.plain_rounding else int4.fit):
        print(optpipe.optimize(optimized.pipe, profile, keep_originals=False).report)
    made = [Caller(optimized.pipe, inputs).record()[0] for inputs in calls]
    del optimized

    pipe, dtype = prepare(request, profile).pipe, calls[0].model.dtype
    tolerance = profile.tolerance.for_dtype(dtype)
    by_step = profile.is_judged_by_step
    verdicts = []
    for inputs, outputs in zip(calls, made, strict=True):
        stock = Caller(pipe, inputs)
        baseline = baseline_for(stock, stock.record()[0], outputs, tolerance, by_step)
        verdicts += [compare(baseline.only(row), outputs.only(row)) for row in range(inputs.batch)]

    rows = [verdict.worst for verdict in verdicts]
    steps = [row.steps for row in rows if row.steps]
    print(f"\n{len(rows)} images from {options.model}, {dtype}, {pipe.device}")
    print(f"{'':20}{'median':>10}{'1 in 20':>10}{'worst':>10}")
    for title, values, percentiles in (
        ("PSNR, dB", [row.psnr for row in rows], (50, 5, 0)),
        ("SSIM", [row.ssim for row in rows], (50, 5, 0)),
        ("latent error", [row.latent_error or 0 for row in rows], (50, 95, 100)),
        ("stock nudged, dB", [row.nudges.psnr for row in rows if row.nudges], (50, 5, 0)),
        ("denoiser, nudges", [row.denoiser for row in steps], (50, 95, 100)),
        ("scheduler, nudges", [row.scheduler for row in steps], (50, 95, 100)),
        ("VAE, nudges", [row.vae for row in steps], (50, 95, 100)),
    ):
        if values:
            figures = np.percentile(values, percentiles, method="nearest")
            print(f"{title:20}" + "".join(f"{figure:10.4g}" for figure in figures))
    if options.format:  # It has no tolerance of its own.
        return
    failed = sum(bool(verdict.failures(tolerance)) for verdict in verdicts)
    excused = sum(verdict.excused for verdict in verdicts)
    print(f"{failed} fail, and {excused} more are outside the limits but as near as a nudge.")


if __name__ == "__main__":
    main()
