"""The train loop's exception."""


class RunError(Exception):
    """A run cannot go on, for a reason that the user can mend."""


def is_out_of_memory(error: Exception) -> bool:
    """JAX raises more than one kind of error for a device that is full, but all bear XLA's status."""
    return "RESOURCE_EXHAUSTED" in str(error)
