version: 1
description: "DiT in fp8 (lossy): expect small visible differences from stock"
extends: dit_fast
rules:
  # This layer is so small that quantizing its input would cost more than fp8 saves.
  - quantize: {exclude: [to_out]}
# 99 in 100 of the demo model's images are within these limits; docs/benchmarks.md has the figures.
# The nudge is the gap between neighbouring values in fp8.
tolerance: {min_psnr: 20, max_relative_error: 0.45, nudge: 0.125}
