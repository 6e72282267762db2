"""TFDS's order of examples, without TFDS."""

import hashlib
from collections.abc import Iterable

import numpy as np


def tfds_order(split: str, keys: Iterable[object]) -> np.ndarray:
    """The positions of `keys` in the order TFDS gives them: by the MD5 of split name and key."""
    digests = [hashlib.md5(f"{split}{key}".encode(), usedforsecurity=False).digest() for key in keys]
    return np.argsort(np.array(digests, "S16"), kind="stable")
