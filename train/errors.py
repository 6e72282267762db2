"""Defines the train loop's exceptions."""


class RunError(Exception):
    """A run is refused or cannot go on. The message gives the cause and the fix."""


class DamagedError(RunError):
    """A file in a workdir is missing or differs from what was written."""


def is_out_of_memory(error: Exception) -> bool:
    """Returns whether a device ran out of memory. JAX raises several types for that, all with this status."""
    return "RESOURCE_EXHAUSTED" in str(error)
