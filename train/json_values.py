"""Converting a run's values to the types that JSON has."""

import json
from collections.abc import Mapping
from typing import Any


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
