version: 1
description: "Large-DiT in fp8 (lossy): expect small visible differences from stock"
extends: large_dit_fast
rules:
  - quantize
# dit_turbo's limits. No trained Large-DiT has been measured against them.
tolerance: {min_psnr: 20, max_relative_error: 0.45}
