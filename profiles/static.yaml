version: 1
description: "Any model that PyTorch can trace: compiled once, then started from the cache"
dtype: auto
rules:
  - compile
  - cache_static_model
  - cuda_graph: {optional: true}
shapes:
  batch: [1, 64]
  sequence: [1, 4096]
