version: 1
description: "auto, with fp8 and skipped steps (lossy): expect visible differences from stock"
extends: auto
rules:
  # Modulation is a quarter of FLUX's weights, and too sensitive for fp8.
  - quantize: {modulation: int8, optional: true}
  - cache_steps: {optional: true}
# Near the worst images from the demo model; docs/step-caching.md has the figures.
tolerance: {min_psnr: 20, max_relative_error: 0.45}
