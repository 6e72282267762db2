"""Loaders, their iterators, and their conversion for other frameworks."""
