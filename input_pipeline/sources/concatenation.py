"""Joining sources."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.schema import Rows
from input_pipeline.sources.classes import widest, with_shared_classes
from input_pipeline.sources.source import Source


class Concatenation(Source):
    """Several sources with the same fields and classes, end to end. Their keys are for messages."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        parts = list(with_shared_classes(sources, joining=True).values())
        if len({part.info.encoded for part in parts}) > 1:
            raise DataError("Cannot join splits whose images differ in size or kind. Load each alone.")
        info = widest([part.info for part in parts])
        sized = [name for name in info.roles if info.encoded and name in info.fields]
        for name in (name for name in sized if len({part.info.fields.get(name) for part in parts}) > 1):
            any_size = info.fields[name]._replace(shape=(None, None, *info.fields[name].shape[2:]))
            info = dataclasses.replace(info, fields={**info.fields, name: any_size})
        super().__init__(sum(map(len, parts)), info)
        for fields in (part.info.fields for part in parts):
            if {k: info.fields[k] if k in sized else v for k, v in fields.items()} != info.fields:
                raise DataError(
                    f"Cannot join splits whose fields differ: {info.fields} and {fields}. Load each alone."
                )
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts[:-1])])

    def _by_part(self, ids: np.ndarray) -> tuple[list[tuple[Source, np.ndarray]], np.ndarray]:
        """Each part with its own ids, and the order that puts their rows back as `ids` has them."""
        owners = np.searchsorted(self._starts, ids, side="right") - 1
        shares = [(part, ids[owners == n] - self._starts[n]) for n, part in enumerate(self._parts)]
        return shares, np.argsort(np.argsort(owners, kind="stable"))

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        shares, back = self._by_part(ids)
        pieces = [part.read(own, fields) for part, own in shares]
        return {name: np.concatenate([piece[name] for piece in pieces])[back] for name in fields}

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        shares, back = self._by_part(ids)
        known = [sizes for part, own in shares if (sizes := part.photo_sizes(own)) is not None]
        return np.concatenate(known)[back] if len(known) == len(shares) else None

    def _digest(self) -> str:
        return digest_of(*(part.digest for part in self._parts))
