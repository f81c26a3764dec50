"""Linear layers with fp8, int8 or int4 weights."""
