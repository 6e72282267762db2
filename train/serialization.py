"""What tells a record that is as it was written from one that is damaged."""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

# Converting a run's values to the types that JSON has.


def to_json(value: Any, *, finite: bool = False) -> Any:
    """Returns `value` with Python's numbers and lists in place of arrays and tuples.

    With `finite`, NaN and the infinities become None, as strict JSON has no form for them. Anything else
    that JSON cannot hold raises TypeError.
    """
    text = json.dumps(value, default=_unwrap)
    return json.loads(text, parse_constant=(lambda _: None) if finite else None)


def _unwrap(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type) or not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold {value!r:.80}")
    return value.tolist()


# What tells a record that is as it was written from one that is damaged.


def of_record(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def of_arrays(arrays: Iterable[Any]) -> int:
    """In any order, as another release of Flax or Optax may flatten a tree in another."""
    return of_record({"arrays": sorted(zlib.crc32(array.tobytes()) for array in arrays)})


def of_file(content: bytes) -> list[int]:
    return [len(content), zlib.crc32(content)]
