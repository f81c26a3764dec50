version: 1
description: "auto, with fp8 matmuls and attention, and skipped steps (lossy): expect visible differences from stock"
extends: auto
rules:
  # Modulation is a quarter of FLUX's weights, and too sensitive for fp8.
  - quantize: {modulation: int8, optional: true}
  # With fewer tokens, attention is too small a share of a step.
  - quantize_attention: {min_tokens: 4096, optional: true}
  # fp8's error is larger than what protecting the layout would mend.
  - cache_steps: {protect_layout: false, optional: true}
# 99 in 100 of the demo model's images are within these limits; docs/benchmarks.md has the figures.
# The nudge is the gap between neighbouring values in fp8.
tolerance: {min_psnr: 20, max_relative_error: 0.45, nudge: 0.125}
