version: 1
description: "Language models with int8 weights (lossy): half the memory, and faster decoding"
extends: llm_fast
rules:
  - quantize: {format: int8}
# Several times what int8 costs SmolLM2 and GPT-2 (docs/benchmarks.md).
tolerance: {max_kl: 0.05, min_top1: 0.85, full_length: 128}
