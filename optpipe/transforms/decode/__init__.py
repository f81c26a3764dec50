"""Decoding for transformers' `generate`, on a preallocated key-value cache."""
