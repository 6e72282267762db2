"""The integer hash behind every order and every draw, and the digest that names data.

The hash uses only wrapping uint32 arithmetic, so NumPy and JAX agree bit for bit under any flag or
version. Golden tests pin it: changing a constant here changes what every seed means.
"""

import hashlib
import json
from typing import Any

import numpy as np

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
