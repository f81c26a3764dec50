version: 1
description: "DiT as static graphs: compiled once, then started from the cache"
dtype: auto
rules:
  - remap_keys: {rename: {'^module\.': ''}}
  - concat_qkv
  - simplify_blocks
  - hoist_conditioning
  - fuse_kernels
  - compile: {blocks: true}
  - delete_passes: [join_sibling_products]  # concat_qkv has joined them already.
  - cache_static_model
  - cuda_graph
shapes:
  batch: [1, 16]
