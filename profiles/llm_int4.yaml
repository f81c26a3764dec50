version: 1
description: "Language models with int4 weights (lossy): a third of the memory, for decoding"
extends: llm_fast
rules:
  - quantize: {format: int4}
# About three times what int4 costs SmolLM2-135M (docs/benchmarks.md).
tolerance: {max_kl: 0.6, min_top1: 0.5, full_length: 128}
