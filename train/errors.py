"""The train loop's exceptions."""


class RunError(Exception):
    """A run is refused or cannot go on. The message gives the cause and the fix."""


class DamagedError(RunError):
    """A file of a workdir is not as it was written."""


def is_out_of_memory(error: Exception) -> bool:
    """JAX raises more than one kind of error for a device that is full, but all bear XLA's status."""
    return "RESOURCE_EXHAUSTED" in str(error)
