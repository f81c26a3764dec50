"""Keeping a pipeline's call within a budget of GPU memory.

The true weights are always on the host, and the GPU has only copies, so nothing is copied back.
`slabs` stores them, `layout` divides a network into slabs, `plan` says which stay on the GPU,
`residence` moves them, `networks` decides when, and `calls` keeps to the budget. `graphs` replays
passes in which nothing moves, and `cuda` has every call of CUDA.
"""
