"""The library's one exception, and the checks that word its common argument errors."""

import difflib
import numbers
from collections.abc import Iterable


class DataError(Exception):
    """A fault in the data: missing, damaged, or not what it claims to be."""


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> ValueError:
    """Builds the error for a mistyped name, offering the nearest match."""
    choices = list(choices)
    near = difflib.get_close_matches(str(name).lower(), choices, n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(f"Unknown {kind} {name!r}.{guess} Choose from: {', '.join(choices)}.")


def whole_number(name: str, value: object, *, least: int = 0, below: int | None = None) -> int:
    """Returns `value` as an int, or says which range it must lie in."""
    if getattr(value, "shape", None) == ():  # such as a step counter kept in a jax.Array
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (below is None or number < below):
            return number
    bound = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
    raise ValueError(f"{name} must be a whole number {bound}, not {value!r}.")
