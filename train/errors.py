"""Defines the train loop's exceptions."""


class RunError(Exception):
    """Raised when a run cannot start, continue or be loaded. The message gives the cause and the fix.

    Examples are a workdir that holds another experiment, code that is not trusted, and a loss that becomes
    NaN. An invalid config raises `ValueError` instead, and data that cannot be read raises `ip.DataError`.
    """


class DamagedError(RunError):
    """A file in a workdir is missing or differs from what was written."""


def is_out_of_memory(error: Exception) -> bool:
    """Returns whether a device ran out of memory. JAX raises several types for that, all with this status."""
    return "RESOURCE_EXHAUSTED" in str(error)
