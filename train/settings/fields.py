"""A config as plain data."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict


def as_json(config: ConfigDict) -> dict[str, Any]:
    for name, value in flatten(fields := config.to_dict()).items():
        try:
            json.dumps(value)
        except TypeError:
            raise ValueError(
                f"config.{name} is {value!r}, which a workdir cannot keep. Use Python's numbers, text and "
                'tuples, such as "bfloat16" for a dtype.'
            ) from None
    return json.loads(json.dumps(fields))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def group_of(name: str, groups: Iterable[str]) -> str | None:
    """The first that is the field `name`, or holds it."""
    return next((group for group in groups if f"{name}.".startswith(f"{group}.")), None)
