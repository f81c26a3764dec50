"""Quantizing to fp8, int8 and int4, and the matmuls on those formats."""
