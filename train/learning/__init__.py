"""What changes a model's state, and what scores it."""
