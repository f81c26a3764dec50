"""Runs of causal language models. Only `calling`, `replay` and `speed` import torch."""
