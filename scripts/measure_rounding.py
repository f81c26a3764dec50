"""What rounding does to a language model's logits: python scripts/measure_rounding.py"""

import argparse
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers.models.llama import modeling_llama

from optpipe.profile import load_profile
from optpipe.runs.execute import prepare
from optpipe.runs.request import Request
from optpipe.runs.text.metrics import compare
from optpipe.runs.text.outputs import TextOutputs

PROMPTS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Give me a recipe for lentil soup.",
    "What is 17 times 23? Show each step.",
    "Describe the causes of the French Revolution.",
    "Write a poem about winter.",
    "Explique en français comment fonctionne un vélo.",
)


def rotate_neighbours(x: torch.Tensor) -> torch.Tensor:
    """The other rotary layout, which is wrong for transformers' Llama."""
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def show(title: str, baseline: TextOutputs, other: TextOutputs, dtype: str) -> None:
    def at(outputs: TextOutputs, step: int) -> TextOutputs:
        tokens, logits = outputs.tokens[:, step, None].clip(0), outputs.logits[:, step, None]
        return replace(outputs, tokens=tokens, logits=logits)

    agreement = compare(baseline, other, dtype)
    steps = range(baseline.kept_steps)
    one_step = max(compare(at(baseline, n), at(other, n), dtype).worst.kl for n in steps)
    top = baseline.logits.max(axis=-1)
    chosen = np.take_along_axis(baseline.logits, other.logits.argmax(-1)[..., None], -1)[..., 0]
    gaps = (top - chosen)[top != chosen] / np.abs(baseline.logits).max(axis=-1)[top != chosen]
    print(
        f"{dtype} against {title}: KL {min(row.kl for row in agreement.rows):.2g} to "
        f"{agreement.worst.kl:.2g} by row, {one_step:.2g} at the worst step; top-1 "
        f"{agreement.worst.top1:.3f}; {sum(row.near_ties for row in agreement.rows)} near-ties; "
        f"widest flip {gaps.max(initial=0):.2g} of the largest logit",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare stock with itself, computed otherwise.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--device")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()

    def caller_in(dtype: str) -> Any:
        request = Request(
            options.model,
            dtype=dtype,
            device=options.device,
            prompts=PROMPTS,
            max_new_tokens=options.tokens,
        )
        return prepare(request, load_profile("stock"))

    exact = caller_in("float32")
    for dtype in options.dtype:
        caller = caller_in(dtype)
        baseline = caller.record()[0]
        print(f"{np.sum(baseline.tokens >= 0)} tokens in {len(PROMPTS)} rows")
        if dtype != "float32":
            show("float32", baseline, exact.follow(baseline.tokens), dtype)
        with patch.object(modeling_llama, "rotate_half", rotate_neighbours):
            show("a wrong rotary layout", baseline, caller.follow(baseline.tokens), dtype)
        caller.pipe.set_attn_implementation("eager")
        show("eager attention", baseline, caller.follow(baseline.tokens), dtype)


if __name__ == "__main__":
    main()
