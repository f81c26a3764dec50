version: 1
description: "Large-DiT at full speed: outputs differ from stock only in rounding"
dtype: auto
rules:
  - concat_qkv
  - simplify_blocks
  - hoist_conditioning
  - fuse_kernels
  - cuda_graph
