version: 1
description: "DiT in fp8 (lossy): expect small visible differences from stock"
extends: dit_fast
rules:
  # This layer is so small that quantizing its input would cost more than fp8 saves.
  - quantize: {exclude: [to_out]}
# Near the worst images from the demo model; docs/quantize.md has the figures.
tolerance: {min_psnr: 20, max_relative_error: 0.45}
