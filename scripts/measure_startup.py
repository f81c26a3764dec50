"""How much longer a first call takes than a later one. Run it twice: cold, and then warm.

OPTPIPE_CACHE_DIR=new TORCHINDUCTOR_CACHE_DIR=new/inductor python scripts/measure_startup.py MODEL
"""

import argparse

import torch

import optpipe
from optpipe.loading.seeded_prompts import seeded_prompt
from optpipe.measure.timing import now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="One with no text encoder, such as random:qwen-image.")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--profile", default="auto")
    options = parser.parse_args()
    pipe = optpipe.load(options.model, dtype="bfloat16", device="cuda", layers=options.layers)
    pipe.set_progress_bar_config(disable=True)
    arguments = seeded_prompt(pipe, ["a lighthouse at dusk"])
    device = pipe.device

    def finish_call() -> float:
        pipe(num_inference_steps=2, output_type="latent", **arguments)
        return now(device)

    start = now(device)
    applied = optpipe.optimize(pipe, options.profile, strict=True, keep_originals=False)
    first, second = finish_call(), finish_call()
    print(
        f"{options.model} on {torch.cuda.get_device_name()}: optimize and a first call take "
        f"{2 * first - start - second:.1f} s longer than the next call, "
        f"with {applied.stats.cache_misses} builds and {applied.stats.cache_hits} from the cache"
    )


if __name__ == "__main__":
    main()
