"""A config as plain data."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict


def as_json(config: ConfigDict) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict()))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def group_of(name: str, groups: Iterable[str]) -> str | None:
    """The first that is the field `name`, or holds it."""
    return next((group for group in groups if f"{name}.".startswith(f"{group}.")), None)
