"""Compares our augmentation policies with their sources, and times them on the host and under `jit`."""
