"""Mixtures of experts, whose weights transformers stacks in 3-D parameters."""
