"""Splitting one model across ranks."""
