"""Linear layers with fp8 or int8 weights."""
