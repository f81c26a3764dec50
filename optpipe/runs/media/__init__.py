"""Runs of diffusers pipelines."""
