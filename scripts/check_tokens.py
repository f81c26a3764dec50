"""Checks that llm_fast's greedy tokens equal stock's in float32, alone and batched."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import optpipe

BATCHES = (1,), (2,), (17,), (255,), (1000,), (3, 64, 65), (1, 17, 255, 1000)
"""The lengths of each batch's prompts."""
NEW_TOKENS = 32


def generate(model: Any, text: list[int], lengths: tuple[int, ...]) -> torch.Tensor:
    width = max(lengths)
    tokens = [[0] * (width - length) + text[length : 2 * length] for length in lengths]
    mask = [[0] * (width - length) + [1] * length for length in lengths]
    return model.generate(
        torch.tensor(tokens, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of at least 2,000 tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    text = AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8")).input_ids
    if len(text) < 2 * max(map(max, BATCHES)):
        parser.error(f"{options.text} has only {len(text)} tokens")
    model = optpipe.load(options.model, dtype="float32", device=options.device)
    expected = [generate(model, text, lengths) for lengths in BATCHES]
    optpipe.optimize(model, "llm_fast", strict=True)
    differing = 0
    for lengths, stock in zip(BATCHES, expected, strict=True):
        equal = torch.equal(generate(model, text, lengths), stock)
        differing += not equal
        print(f"Prompts of {lengths} tokens: {'equal' if equal else 'DIFFERENT'}", flush=True)
    raise SystemExit(differing > 0)


if __name__ == "__main__":
    main()
