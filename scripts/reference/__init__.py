"""Generates docs/reference/ from the docstrings, the command-line flags and the config fields."""
