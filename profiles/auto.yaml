version: 1
description: "Every lossless rule that suits the model and its device"
dtype: auto
rules:
  - concat_qkv: {optional: true}
  - simplify_blocks: {optional: true}
  - hoist_conditioning: {optional: true}
  - fuse_kernels: {optional: true}
  - preallocate_cache: {optional: true}
  - compile_blocks: {optional: true}
  - cuda_graph: {optional: true}
