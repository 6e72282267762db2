"""How views lie in a batch: their images under the kind's name, and their other fields under "name/field"."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

Fields = dict[str, Any]


def name_in_batch(name: str, field: str) -> str:
    return name if field == "image" else f"{name}/{field}"


def opened(batch: Fields, name: str, number: int) -> Fields:
    """The batch, with one view's fields under their plain names."""
    own = {k.removeprefix(f"{name}/"): v[:, number] for k, v in batch.items() if k.startswith(f"{name}/")}
    return {**batch, **own, "image": batch[name][:, number]}


def gathered(
    name: str, views: Sequence[Mapping[str, Any]], shared: Collection[str], roles: Collection[str], xp: Any
) -> Fields:
    """What is the views' own, stacked: the fields that have a role, and those that they have added."""
    own = [field for field in views[0] if field in roles or field not in shared]
    return {name_in_batch(name, field): xp.stack([view[field] for view in views], axis=1) for field in own}


def without_originals(batch: Fields, roles: Collection[str]) -> Fields:
    return {name: values for name, values in batch.items() if name not in roles}
