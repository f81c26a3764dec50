"""One self-contained HTML page, from the folders of `run`, `explain` and `tune`. No torch."""
