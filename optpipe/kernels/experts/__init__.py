"""Mixtures of experts: choosing them, and multiplying by only the chosen ones."""
