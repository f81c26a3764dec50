"""Step caching: on some steps a denoiser does not run, and its output is extrapolated."""
