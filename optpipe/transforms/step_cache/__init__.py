"""Step caching: skipping most of a denoiser's blocks on some steps."""
