"""Quality against work, for step caching and its peers."""
