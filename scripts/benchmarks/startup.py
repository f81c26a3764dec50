"""How much longer a first call takes than the next, and whether its output is stock's.

The compilers' caches are kept in the given folder, so a second run shows a later process.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

import optpipe
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.measure.timing import now
from optpipe.profile import load_profile
from optpipe.runs.identity import hardware

from .plan import keep_caches_in
from .steps import compile_each_block, sample
from .timing import relative_error

DTYPE = "bfloat16"
SIDES: dict[str, Callable[[Any], object]] = {
    "auto": partial(optpipe.optimize, profile="auto", strict=True, keep_originals=False),
    "compiled": compile_each_block,
}


def loaded(model: str, layers: int | None) -> Any:
    pipe = optpipe.load(model, dtype=DTYPE, layers=layers)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def caller(pipe: Any) -> partial[Tensor]:
    prompt = seeded_prompt(pipe, ["a lighthouse at dusk"])
    return partial(sample, pipe, pipe.device, num_inference_steps=2, output_type="latent", **prompt)


def first_call(pipe: Any, side: str) -> tuple[Tensor, float]:
    """Its latents, and the extra seconds, which include those of `optimize`."""
    call, device = caller(pipe), pipe.device
    start = now(device)
    SIDES[side](pipe)
    latents = call()
    between = now(device)
    call()
    return latents, (between - start) - (now(device) - between)


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmarks.startup", description=__doc__)
    parser.add_argument("model", help="One with no text encoder, such as random:qwen-image.")
    parser.add_argument("caches", type=Path, help="A new folder, for a cold start.")
    parser.add_argument("--side", choices=SIDES, default="auto")
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    keep_caches_in(options.caches.resolve())

    load = partial(loaded, options.model, options.layers)
    latents, extra = first_call(load(), options.side)
    error = relative_error(latents, caller(load())())  # Last, or stock would warm the libraries.
    limit = load_profile("auto").tolerance.for_dtype(DTYPE).max_relative_error
    print(
        f"{options.model}, {options.side}, on {hardware(latents.device)['name']}: the first call "
        f"takes {extra:.1f} s more, with a latent error of {error:.4f} (limit {limit})"
    )
    raise SystemExit(0 if limit is not None and error <= limit else 1)


if __name__ == "__main__":
    main()
