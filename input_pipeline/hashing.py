"""Values: frozen objects that compare by their arguments, pickle, and print as the call that made them."""

import dataclasses
import hashlib
import inspect
import json
from typing import Any, dataclass_transform

import numpy as np

# The integer hash behind every order and every draw, and the digest that names data.
#
# The hash uses only wrapping uint32 arithmetic, so NumPy and JAX agree bit for bit under any flag or
# version. Golden tests pin it: changing a constant here changes what every seed means.


Words = Any  # a uint32 array, from NumPy or JAX
Key = tuple[Words, Words]  # 64 bits, so that the keys of a long run do not collide

_GOLDEN = np.uint32(0x9E3779B9)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def mix(x: Words) -> Words:
    """A bijection on 32 bits with full avalanche (Chris Wellons's lowbias32 constants)."""
    x = x ^ (x >> 16)  # a copy, which NumPy may then change in place
    x *= np.uint32(0x7FEB352D)
    x ^= x >> 15
    x *= np.uint32(0x846CA68B)
    x ^= x >> 16
    return x


def named_key(name: str) -> Key:
    """The key for a piece of text. Its words have shape (1,): NumPy warns when scalars wrap."""
    words = np.frombuffer(hashlib.sha256(name.encode()).digest(), "<u4").astype(np.uint32)
    return words[:1], words[1:2]


def fold(key: Key, *words: Words) -> Key:
    """Derives a new key from `key` and each of `words`, broadcasting."""
    a, b = key
    for word in words:
        b = mix(b + mix(a ^ word) + _GOLDEN)
        a = mix(a + b)
    return a, b


def fold_wide(key: Key, numbers: np.ndarray) -> Key:
    """Folds in NumPy integers of up to 64 bits."""
    return fold(key, numbers.astype(np.uint32), (numbers >> 32).astype(np.uint32))


def bits(key: Key, counter: Words) -> Words:
    """The `counter`th 32 random bits of `key`."""
    return mix(mix(key[0] + counter * _GOLDEN) ^ key[1])


# Values: frozen objects that compare by their arguments, pickle, and print as the call that made them.


@dataclass_transform(frozen_default=True)
class Value:
    """Each subclass is a frozen dataclass. One that users call like a function is named like one."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)

    def __init__(self) -> None:
        """Each subclass gets its own. Type checkers take this for that of one with no fields."""

    def __post_init__(self) -> None:
        for name, argument in self._arguments().items():
            object.__setattr__(self, name, _frozen(argument))
        self.check()

    def check(self) -> None:
        """Raises ValueError for arguments that make no sense."""

    def _arguments(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}  # type: ignore[arg-type]

    def _compared(self) -> tuple[Any, ...]:
        return _plain(tuple(self._arguments().values()))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash((type(self), self._compared()))

    def __repr__(self) -> str:
        shown = []
        for place, each in enumerate(inspect.signature(type(self)).parameters.values()):
            if _plain(argument := getattr(self, each.name)) == each.default:
                continue
            text = argument.__name__ if inspect.isfunction(argument) else repr(argument)
            shown.append(text if place == 0 and each.kind != each.KEYWORD_ONLY else f"{each.name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _frozen(argument: Any) -> Any:
    """A list becomes a tuple and an array a read-only copy, which nobody can change later."""
    if hasattr(argument, "__array__") and not isinstance(argument, np.generic):
        (array := np.array(argument)).flags.writeable = False
        return array if array.ndim else array[()]
    return tuple(map(_frozen, argument)) if isinstance(argument, list | tuple) else argument


def _plain(argument: Any) -> Any:
    """In a form that hashes, and for data is JSON."""
    if isinstance(argument, np.ndarray):
        return argument.dtype.str, argument.shape, hashlib.sha256(argument.tobytes()).hexdigest()
    if isinstance(argument, tuple | list | dict):
        return tuple(map(_plain, argument.items() if isinstance(argument, dict) else argument))
    return argument.item() if isinstance(argument, np.generic) else argument
