"""16-bit matmuls, and their epilogues."""
