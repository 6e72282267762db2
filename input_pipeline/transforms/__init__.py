"""Pure functions over a batch, for use under `jit`. The public ones are exported by the package."""
