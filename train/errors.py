"""The train loop's exception."""


class RunError(Exception):
    """A run cannot go on, for a reason that the user can mend."""
