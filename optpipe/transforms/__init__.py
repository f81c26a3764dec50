"""What rules do to a model. Importing this package imports no torch."""
