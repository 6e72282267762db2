"""The one command for someone with a GPU or a TPU. See docs/accelerators.md."""
