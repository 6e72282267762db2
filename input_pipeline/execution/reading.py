"""The stages that turn ids into this process's untransformed rows."""

import copy
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np

from input_pipeline.execution.stage import Stage
from input_pipeline.io.resources import ranges
from input_pipeline.schema import (
    Field,
    ImageField,
    Info,
    Kind,
    LabelMapField,
    Picked,
    Rows,
    batch_dtype,
    cast_for_batch,
    is_numeric,
)
from input_pipeline.sources.classes import Numbering, has_words
from input_pipeline.sources.objects import AS_PHOTO
from input_pipeline.sources.source import Source


def batch_fields(info: Info) -> list[str]:
    """The numeric ones, and "label"."""
    return [k for k, v in info.fields.items() if is_numeric(v.dtype) or (k == "label" and has_words(info))]


class Read(Stage):
    """Adds the `batch_fields`, for the rows that are not padding.

    `leave` is as for `Source.read`. With `as_photo`, an object's images come as photos.
    """

    name = "read"
    advice = "Put the cache on a faster disk. For as_source, raise num_threads or use source.save."

    def __init__(
        self, source: Source, num_threads: int | None, leave: Collection[str] = (), *, as_photo: bool = False
    ) -> None:
        self._source, self._leave, info = source, leave, source.info
        self._numbering = Numbering(info.label_names["label"]) if has_words(info) else None
        self.fields = {
            name: Field(shape, batch_dtype(name, dtype if is_numeric(dtype) else np.dtype(np.int32)))
            for name, (shape, dtype) in info.fields.items()
            if name in batch_fields(info)
        }
        self._partners = {
            k: _as_partner(v, info.kinds[k], in_place=info.is_user_object)
            for k, v in self.fields.items()
            if k in info.kinds and k != "image"
        }
        self.fields |= self._partners
        self._names = [AS_PHOTO if as_photo and name == "image" else name for name in self.fields]
        arrays = (v for k, v in self.fields.items() if k not in info.kinds or not (info.encoded or as_photo))
        self.row_bytes = sum(field.nbytes for field in arrays)
        if info.is_user_object:  # a user's own object may not be thread-safe
            self.threads, self.slow = num_threads or 1, True

    def __call__(self, rows: Rows, keys: np.ndarray) -> dict[str, Any]:
        ids, leave = rows["id"], self._leave
        if ids[-1] < 0:  # padding only ever comes last
            ids, leave = ids[ids >= 0], ()
        found = dict(zip(self.fields, self._source.read(ids, self._names, leave).values(), strict=True))
        if self._numbering:
            found["label"] = self._numbering(found["label"])
        found = {
            k: cast_for_batch(k, v, batch_dtype(k, v.dtype)) if _is_numbers(v) else v
            for k, v in found.items()
        }
        for name, (shape, dtype) in self._partners.items():
            if _is_numbers(found[name]):
                found[name] = found[name].astype(dtype, copy=False).reshape(len(ids), *shape)
        return found | rows


def _as_partner(field: Field, role: Kind, *, in_place: bool) -> Field:
    """An image has channels. A label map has room for 255, and an object's for more than its first needed."""
    if role is LabelMapField and in_place and field.dtype.itemsize < 4:
        return Field(field.shape, np.dtype(np.int32))
    shape = (*field.shape, 1)[:3] if role is ImageField else field.shape
    return Field(shape, np.promote_types(field.dtype, np.uint8) if field.dtype.kind in "bi" else field.dtype)


def _is_numbers(values: np.ndarray | Picked) -> bool:
    return isinstance(values, np.ndarray) and not values.dtype.hasobject


class InTurns(Stage):
    """Reads and decodes a few of an object's large photos at a time, so that a batch's are never all held."""

    def __init__(self, source: Source, read: Read, decode: Stage) -> None:
        self._source, self._read, self._decode, self._sharers = source, read, decode, 1
        self.name, self.threads, self.slow = f"{read.name}, {decode.name}", read.threads, True
        self.row_bytes = read.row_bytes + decode.row_bytes

    def shared_by(self, threads: int) -> Self:
        shared = copy.copy(self)
        vars(shared).update(_decode=self._decode.shared_by(threads), _sharers=threads)
        return shared

    def close(self) -> None:
        self._decode.close()

    def remark(self) -> str:
        return self._decode.remark()

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        at_once = max(self._source.rows_at_once(len(keys) * self._sharers) // self._sharers, 1)
        turns = [slice(each.start, each.stop) for each in ranges(len(keys), at_once)]
        parts = [self._decode(self._read({"id": rows["id"][own]}, keys[own]), keys[own]) for own in turns]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} | rows


class CheckLabels(Stage):
    """For a user's object, whose labels could not be checked when the loader was made."""

    name = "check labels"

    def __init__(self, check: Callable[[np.ndarray], None]) -> None:
        self._check = check

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        self._check(rows["label"])
        return rows


class Pad(Stage):
    """Fills an evaluation's last batch with zeros, and adds "mask"."""

    name = "pad"

    def __call__(self, rows: dict[str, Any], keys: np.ndarray) -> dict[str, Any]:
        mask = rows["id"] >= 0
        if not mask[-1]:
            rows = {name: _padded(values, len(mask)) for name, values in rows.items()}
        return {**rows, "mask": mask}


def _padded(values: np.ndarray, count: int) -> np.ndarray:
    return np.pad(values, [(0, count - len(values))] + [(0, 0)] * (values.ndim - 1))
