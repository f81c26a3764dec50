version: 1
description: "Language models at full speed: outputs differ from stock only in rounding"
dtype: auto
rules:
  # These are for Llama, Mistral and Qwen2. Other models keep their own blocks.
  - concat_qkv: {optional: true}
  - simplify_blocks: {optional: true}
  - fuse_kernels: {optional: true}
  - preallocate_cache: {optional: true}
  - cuda_graph
