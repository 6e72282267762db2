"""The sets of values that config fields take."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple


class Range(NamedTuple):
    """A set of values.

    Attributes:
        type: What a flag's text is parsed as. `object` stands for any Python literal.
        description: The set in words, to follow "must be".
        contains: Tests a value.
    """

    type: type
    description: str
    contains: Callable[[Any], bool]

    def optional(self) -> "Range":
        """Returns this range with None added, which leaves a field unset."""
        return Range(self.type, f"{self.description}, or None", lambda x: x is None or self.contains(x))

    def tuples(self, *, shortest: int = 0) -> "Range":
        """Returns the range of tuples of these values."""

        def contains(values: Any) -> bool:
            return (
                isinstance(values, tuple | list)
                and len(values) >= shortest
                and all(map(self.contains, values))
            )

        length = f" of {shortest} or more" if shortest else ""
        return Range(tuple, f"a tuple{length}, each {self.description}", contains)


def one_of(*choices: Any) -> Range:
    return Range(type(choices[0]), f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def instances(flag_type: type, description: str, types: Any) -> Range:
    return Range(flag_type, description, lambda value: isinstance(value, types))


def _integers(least: int) -> Range:
    return Range(
        int, f"an integer of at least {least}", lambda x: isinstance(x, numbers.Integral) and int(x) >= least
    )


def _numbers(description: str, test: Callable[[Any], bool]) -> Range:
    return Range(float, f"a number {description}", lambda x: isinstance(x, numbers.Real) and test(x))


NATURAL, COUNT = _integers(0), _integers(1)
FINITE = _numbers("that is finite", math.isfinite)
POSITIVE = _numbers("above 0", lambda value: 0 < value < math.inf)
AMOUNT = _numbers("of at least 0", lambda value: 0 <= value < math.inf)
LIMIT = _numbers("of at least 0", lambda value: value >= 0)
SHARE = _numbers("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_1 = _numbers("from 0 to below 1", lambda value: 0 <= value < 1)
SIZES = COUNT.tuples(shortest=1)
BOOL = Range(bool, "True or False", lambda value: value in (True, False))
TEXT = instances(str, "text", str)
NAME = Range(str, "a name or a path", lambda value: isinstance(value, str) and bool(value))
ANYTHING = Range(object, "any value that JSON can hold", lambda _: True)
PATTERNS = instances(object, "text, or a tuple or dict of texts", str | tuple | list | dict).optional()
PALETTE = instances(
    object, "a dict, such as {'soil': (0, 0, 0), 'crop': (0, 255, 0)}", tuple | list | dict
).optional()
