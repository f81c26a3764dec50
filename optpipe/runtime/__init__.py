"""What rewritten pipelines need while they run: undo, change detection, graphs and counters."""
