"""A profile against stock on a CPU, in turns and by CPU time, so that a busy machine will do.

OMP_NUM_THREADS=1 python scripts/time_cpu_text.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import time
from statistics import median, quantiles
from typing import Any

import torch

import optpipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--profile", default="auto")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=32, help="New ones, after a prompt of 16.")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    stock, fast = (optpipe.load(options.model, dtype=options.dtype, device="cpu") for _ in range(2))
    optpipe.optimize(fast, options.profile, strict=True)
    prompt = torch.arange(10, 26)[None]
    length = dict.fromkeys(["min_new_tokens", "max_new_tokens"], options.tokens)

    def seconds(model: Any) -> float:
        start = time.process_time()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **length)
        return time.process_time() - start

    _, *rounds = [(seconds(stock), seconds(fast)) for _ in range(1 + options.rounds)]
    before, after = map(median, zip(*rounds, strict=True))
    low, middle, high = quantiles(theirs / ours for theirs, ours in rounds)
    print(
        f"stock {before:.2f} s, {options.profile} {after:.2f} s: "
        f"{middle:.2f}x (quartiles {low:.2f} to {high:.2f})"
    )


if __name__ == "__main__":
    main()
