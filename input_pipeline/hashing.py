"""The integer hash behind every order and random draw, the digests that name data, and `Value`.

The hash uses only wrapping uint32 arithmetic, so NumPy and JAX agree bit for bit under any flag or version.
Golden tests pin it: changing a constant here changes what every seed means.
"""

import dataclasses
import hashlib
import inspect
import json
from typing import Any, dataclass_transform

import numpy as np

Words = Any  # A uint32 array, from NumPy or JAX.
Key = tuple[Words, Words]  # A key has 64 bits, so that those of a long run do not collide.

_GOLDEN = np.uint32(0x9E3779B9)  # This is 2**32 divided by the golden ratio.


def digest_of(*parts: object) -> str:
    """Returns the SHA-256 of the parts' JSON, in hexadecimal. The order of a dict's keys does not matter."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def mix(x: Words) -> Words:
    """Scrambles each word with Chris Wellons's lowbias32, a bijection on 32 bits with full avalanche."""
    x = x ^ (x >> 16)  # This makes a copy, which NumPy may then change in place.
    x *= np.uint32(0x7FEB352D)
    x ^= x >> 15
    x *= np.uint32(0x846CA68B)
    x ^= x >> 16
    return x


def named_key(name: str) -> Key:
    """Returns the key for a string. Its words have the shape (1,), because NumPy warns when scalars wrap."""
    words = np.frombuffer(hashlib.sha256(name.encode()).digest(), "<u4").astype(np.uint32)
    return words[:1], words[1:2]


def fold(key: Key, *words: Words) -> Key:
    """Derives a new key from `key` and each of `words` in turn. The arrays are broadcast together."""
    a, b = key
    for word in words:
        b = mix(b + mix(a ^ word) + _GOLDEN)
        a = mix(a + b)
    return a, b


def bits(key: Key, counter: Words) -> Words:
    """Returns 32 random bits for each `counter`, which is a position in the key's random stream."""
    return mix(mix(key[0] + counter * _GOLDEN) ^ key[1])


@dataclass_transform(frozen_default=True)
class Value:
    """A frozen object that compares by its arguments, pickles, and prints as the call that made it.

    Each subclass becomes a frozen dataclass. One that users call like a function has a lowercase name.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)

    def __init__(self) -> None:
        """Exists only for type checkers. Each subclass gets its own `__init__` as a dataclass."""

    def __post_init__(self) -> None:
        for name, argument in self._arguments().items():
            object.__setattr__(self, name, _frozen(argument))
        self.check()

    def check(self) -> None:
        """Raises a ValueError if the arguments are invalid. Subclasses override it."""

    def _arguments(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}  # type: ignore[arg-type]

    def _compared(self) -> tuple[Any, ...]:
        """Returns what equality and hashing compare. An order's digest covers it too."""
        return _hashable(tuple(self._arguments().values()))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash((type(self), self._compared()))

    def __repr__(self) -> str:
        shown = []
        for position, parameter in enumerate(inspect.signature(type(self)).parameters.values()):
            argument = getattr(self, parameter.name)
            if _hashable(argument) == parameter.default:
                continue
            text = argument.__name__ if inspect.isfunction(argument) else repr(argument)
            is_positional = position == 0 and parameter.kind != parameter.KEYWORD_ONLY
            shown.append(text if is_positional else f"{parameter.name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _frozen(argument: Any) -> Any:
    """Turns lists into tuples and arrays into read-only copies, so that the caller cannot change them."""
    if hasattr(argument, "__array__") and not isinstance(argument, np.generic):
        array = np.array(argument)
        array.flags.writeable = False
        return array if array.ndim else array[()]
    return tuple(map(_frozen, argument)) if isinstance(argument, list | tuple) else argument


def _hashable(argument: Any) -> Any:
    """Returns an argument in a hashable form. If it holds only data, the form can also be written as JSON."""
    if isinstance(argument, np.ndarray):
        return argument.dtype.str, argument.shape, hashlib.sha256(argument.tobytes()).hexdigest()
    if isinstance(argument, tuple | list | dict):
        return tuple(map(_hashable, argument.items() if isinstance(argument, dict) else argument))
    return argument.item() if isinstance(argument, np.generic) else argument
