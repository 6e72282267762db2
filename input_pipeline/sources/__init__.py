"""Examples that can be read by index."""
