"""What tells a record that is as it was written from one that is damaged."""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any


def of_record(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def of_arrays(arrays: Iterable[Any]) -> int:
    """In any order, as another release of Flax or Optax may flatten a tree in another."""
    return of_record({"arrays": sorted(zlib.crc32(array.tobytes()) for array in arrays)})


def of_file(content: bytes) -> list[int]:
    return [len(content), zlib.crc32(content)]
