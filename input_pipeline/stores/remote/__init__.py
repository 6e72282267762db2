"""Stores in a bucket: copying one, or reading it in place."""
