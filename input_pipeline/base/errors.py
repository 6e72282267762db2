"""The library's exceptions, and the checks that word its common argument errors."""

import difflib
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class DataError(Exception):
    """A fault in the data: missing, damaged, or not what it claims to be."""


class AmbiguityError(DataError):
    """The data could mean several things, and an argument would settle which.

    Args:
        cause: What was found, as full sentences.
        fixes: For each reading, a condition such as "If gt/ holds masks", and the arguments that select it.
    """

    def __init__(self, cause: str, *fixes: tuple[str, Mapping[str, Any]]) -> None:
        super().__init__(cause, *fixes)
        self.cause, self.fixes = cause, fixes
        self.call: tuple[Any, ...] = ()  # the positional arguments of the `load` that was refused, if any

    def written(self, write: Callable[[Mapping[str, Any]], str]) -> str:
        """Returns the message, with each fix's arguments as `write` gives them."""
        return self.cause + "".join(f"\n{when}: {write(arguments)}" for when, arguments in self.fixes)

    def __str__(self) -> str:
        start = "".join(f"{argument!r}, " for argument in self.call)
        return self.written(
            lambda given: f"ip.load({start}{_keywords(given)})" if start else _keywords(given)
        )


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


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
