"""How quantizing changes a language model's predictions.

python scripts/measure_perplexity.py TEXT
"""

import argparse
import copy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import optpipe
from optpipe.transforms.quantize import int4

CASES: dict[str, dict[str, Any]] = {
    "int8": {"format": "int8"},
    "int8 with the head": {"format": "int8", "exclude_sensitive": False},
    "int4": {"format": "int4"},
    "int4 by plain rounding": {"format": "int4"},
    "int4 with the head": {"format": "int4", "exclude_sensitive": False},
}


def compare(stock: Any, model: Any, windows: list[Tensor]) -> str:
    sums = torch.zeros(4, dtype=torch.float64)
    for tokens in windows:
        before, after = (m(tokens[None, :-1]).logits[0].log_softmax(-1) for m in (stock, model))
        losses = (
            functional.nll_loss(side, tokens[1:], reduction="sum") for side in (before, after)
        )
        divergence = functional.kl_div(after, before, reduction="sum", log_target=True)
        same = (before.argmax(-1) == after.argmax(-1)).sum()
        sums += torch.stack([*losses, divergence, same]).cpu()
    means = sums / sum(len(tokens) - 1 for tokens in windows)
    old, new = means[:2].exp()
    return (
        f"perplexity {old:.3f} to {new:.3f} ({new / old - 1:+.2%}), "
        f"KL {means[2]:.4f}, top-1 agreement {means[3]:.1%}"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Compare formats with float32 on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=4096, help="The first so many.")
    parser.add_argument("--window", type=int, default=512, help="Tokens in one forward pass.")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")

    words = " ".join(options.text.read_text("utf-8").split())
    tokens = AutoTokenizer.from_pretrained(options.model).encode(words, verbose=False)
    tokens = torch.tensor(tokens[: options.tokens], device=options.device)
    if len(tokens) < 2:
        parser.error(f"{options.text} has fewer than two tokens")
    windows = [window for window in tokens.split(options.window) if len(window) > 1]
    stock = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    stock.to(options.device)
    head = stock.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.clone())  # A tied head would stay unquantized.

    print(f"{options.model}, {len(tokens)} tokens of {options.text}")
    for title, settings in CASES.items():
        model, profile = copy.deepcopy(stock), {"rules": [{"quantize": settings}]}
        with patch.object(int4, "fit", int4.plain_rounding if "plain" in title else int4.fit):
            applied = optpipe.optimize(model, profile, keep_originals=False)
        layers = len(applied.report["quantize"].sites)
        print(f"{title}, {layers} layers: {compare(stock, model, windows)}")


if __name__ == "__main__":
    main()
