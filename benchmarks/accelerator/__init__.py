"""Checks and times the `:full` configs on a GPU or a TPU, or compiles them for an H100."""
