"""Runs of `--inputs FILE`: a folder of batches, each of which is an ordinary run."""
