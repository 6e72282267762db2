"""The streams of batches that users hold, and their saved position."""
