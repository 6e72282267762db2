"""Converts a run's values to JSON, and computes the checksums that detect damage to its files."""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any


def to_json(value: Any, *, finite: bool = False) -> Any:
    """Returns `value` with Python's numbers and lists in place of arrays and tuples.

    Args:
        value: Any nesting of mappings, sequences, arrays, numbers and strings.
        finite: Whether to replace NaN and the infinities with None, as strict JSON cannot hold them.

    Raises:
        TypeError: If `value` contains anything else.
    """
    text = json.dumps(value, default=_to_builtin)
    return json.loads(text, parse_constant=(lambda _: None) if finite else None)


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type) or not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold {value!r:.80}")
    return value.tolist()


def record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def arrays_checksum(arrays: Iterable[Any]) -> int:
    """Returns a checksum that ignores the arrays' order, which may change with Flax's or Optax's release."""
    return record_checksum({"arrays": sorted(zlib.crc32(array.tobytes()) for array in arrays)})


def file_checksum(content: bytes) -> list[int]:
    """Returns the content's length and its CRC-32."""
    return [len(content), zlib.crc32(content)]
