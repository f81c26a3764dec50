"""Time, memory, and how far one output is from another."""
