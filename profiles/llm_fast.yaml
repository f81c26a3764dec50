version: 1
description: "Language models at full speed: outputs differ from stock only in rounding"
dtype: auto
rules:
  # These three are for blocks like Llama's, Qwen3's or Gemma's. Other models keep their own.
  - concat_qkv: {optional: true}
  - simplify_blocks: {optional: true}
  - fuse_kernels: {optional: true}
  - preallocate_cache
  - cuda_graph
