"""Quantizing to fp8 and int8, and the matmuls on those formats."""
