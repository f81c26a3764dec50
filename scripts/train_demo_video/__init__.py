"""Training the bundled video model."""
