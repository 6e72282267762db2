"""Sources, which are collections of examples that can be read by index."""
