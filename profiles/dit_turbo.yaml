version: 1
description: "DiT in fp8 (lossy): expect small visible differences from stock"
extends: dit_fast
rules:
  # This layer is so small that quantizing its input would cost more than fp8 saves.
  - quantize: {exclude: ['attn1\.to_out']}
# Just past the worst of 200 images from the demo model: 23.3 dB, and 0.37.
tolerance: {min_psnr: 20, max_relative_error: 0.45}
