"""Derives a source from another without copying an image: `Source.filter` and `Source.with_columns`."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.io.resources import ranges
from input_pipeline.schema import (
    BOX_LABELS,
    BOXES,
    KEYPOINTS,
    PART,
    Info,
    LabelMapField,
    PerBoxField,
    Rows,
    is_numeric,
    unknown_name,
)
from input_pipeline.sources.arrays import binary_masks_as_classes, box_source, from_arrays
from input_pipeline.sources.boxes import box_rows, split_boxes
from input_pipeline.sources.fields import standard_fields
from input_pipeline.sources.roles import info_with_kinds
from input_pipeline.sources.source import Source
from input_pipeline.store.columns import FORM, PATH
from input_pipeline.store.remote import Remote
from input_pipeline.store.staging import hash_of_rows

_ROWS_PER_READ = 4096
_RESERVED = {"id": "each example's position", "mask": "the rows that are not padding"}


class _ClassNumbers(np.ndarray):
    """Integer labels that raise an error when compared with names. NumPy would find no row equal."""

    def __eq__(self, other: Any) -> Any:
        return np.asarray(self) == _without_names(other)

    def __ne__(self, other: Any) -> Any:
        return np.asarray(self) != _without_names(other)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.isin:
            _without_names(args[-1])
        return super().__array_function__(function, types, args, kwargs)


def _without_names(values: Any) -> Any:
    if np.asarray(values).dtype.kind in "US":
        raise ValueError(
            f"These labels are class numbers, so none of them equals {values!r:.60}. Compare them with "
            "source.info.class_names.index(name)."
        )
    return values


class Columns(Mapping[str, np.ndarray]):
    """A source's whole columns, each of which is read when it is first asked for. It decodes no image."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._read: Rows = {}
        info = source.info
        # A user's object may decode a file for any image that it gives.
        self._names = [
            name
            for name, field in info.fields.items()
            if not (field.is_encoded or (field.is_spatial and info.is_user_object))
        ]

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._source.info.fields:
            raise KeyError(str(unknown_name("field", name, self._names)))
        if name not in self._names:
            raise ValueError(
                f"filter decodes no image, so it cannot give {name!r}. To filter by the pixels, compute a "
                "score with source.map, add it with source.with_columns, and filter on that."
            )
        if name not in self._read:
            column = self._source.column(name)
            has_names = name in self._source.info.label_names and is_numeric(column.dtype)
            self._read[name] = column.view(_ClassNumbers) if has_names else column
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def filtered(source: Source, predicate: Callable[[Columns], Any]) -> Source:
    """Implements `Source.filter`."""
    if not callable(predicate):
        raise ValueError(
            "filter takes a function, such as lambda columns: columns['score'] > 0.5. For a mask that you "
            "already have, use source.select(mask)."
        )
    result = predicate(Columns(source))
    mask = np.asarray(result)
    if mask.dtype != bool or mask.shape != (len(source),):
        found = f"{mask.dtype} of shape {mask.shape}" if mask.ndim else repr(result)
        raise ValueError(
            f"filter's function must return one boolean for each of the {len(source):,} examples, not "
            f"{found}. It gets whole columns, so compare them as arrays, and join conditions with & and |."
        )
    if not mask.any():
        raise ValueError(
            f"The filter keeps none of the {len(source):,} examples of {source.info.name}. Loosen it."
        )
    return source.select(mask)


def columns_digest(source: Source, names: Sequence[str]) -> str:
    """Reads some fields of every example, and returns a hash of their values.

    The `digest` of a table leaves out most of its columns, so that editing a caption does not invalidate
    saved positions. Use this function to detect changes in such columns.

    Args:
        source: Any source.
        names: The fields to hash. The content of encoded images is left out.
    """
    digest = ""
    for rows in ranges(len(source) if names else 0, _ROWS_PER_READ):
        digest = digest_of(digest, hash_of_rows(source.read(np.asarray(rows), names)))
    return digest


def check_field_names(names: Iterable[object]) -> None:
    """Raises ValueError for a name that a new field cannot have."""
    for name in names:
        if not isinstance(name, str) or not name or name.endswith((FORM, PATH)):
            raise ValueError(f"{name!r} cannot be the name of a field. Choose another.")
        if name in _RESERVED:
            raise ValueError(
                f"The field name {name!r} is reserved: in a batch it holds {_RESERVED[name]}. Choose another."
            )


def with_columns(source: Source, values: Mapping[str, Any]) -> Source:
    """Implements `Source.with_columns`."""
    if not values:
        raise ValueError(
            "with_columns takes an array for each new field, such as with_columns(weight=array)."
        )
    check_field_names(values)
    others, per_box, _ = split_boxes(values, {}, "xyxy" if BOXES in source.info.roles else None)
    if per_box:
        source = with_boxes(source, per_box)
        if not others:
            return source
    arrays = standard_fields(others)
    for name, array in arrays.items():
        if len(array) != len(source):
            raise ValueError(
                f"{name!r} has {len(array):,} rows, but {source.info.name} has {len(source):,} examples. "
                "Give one row for each example, in the source's order."
            )
        if isinstance(source.info.fields.get(name), LabelMapField):
            arrays[name] = binary_masks_as_classes(array)
    # However often it is called, reading goes only one level deeper.
    if isinstance(source, WithColumns) and source.arrays:
        arrays = source.arrays | arrays
        source = source.parent
    return WithColumns(source, from_arrays(arrays), arrays)


def with_boxes(
    source: Source,
    per_box: Mapping[str, Any],
    box_format: str | None = None,
    class_names: Sequence[str] | None = None,
    keypoint_names: Sequence[str] | None = None,
) -> Source:
    """Returns the source with these per-box fields, which are checked together with those that it has."""
    info = source.info
    kept = [
        name for name, field in info.fields.items() if isinstance(field, PerBoxField) and name not in per_box
    ]
    if BOX_LABELS in kept:
        class_names = info.label_names.get(BOX_LABELS)
    sizes = (
        source.image_sizes(np.arange(len(source))).tolist()
        if "image" in info.fields
        else [None] * len(source)
    )
    columns = {**{name: source.column(name) for name in kept}, **per_box}
    keypoint_names = keypoint_names or info.label_names.get(KEYPOINTS)
    return WithColumns(source, box_source(*box_rows(columns, sizes, box_format, class_names, keypoint_names)))


class WithColumns(Source):
    """Another source's examples, with some fields that are read from arrays instead.

    Args:
        parent: The source of the other fields.
        added: The source of each field that is added or replaced.
        arrays: What `from_arrays` made `added` from, unless it holds boxes.
    """

    def __init__(self, parent: Source, added: Source, arrays: Rows | None = None) -> None:
        self.parent, self._added, self.arrays = parent, added, arrays
        super().__init__(len(parent), _info_with(parent.info, self._added.info))
        self.bytes_held = parent.bytes_held
        self.part_sizes = () if PART in added.info.fields else parent.part_sizes

    def _owner(self, name: str) -> Source:
        return self._added if name in self._added.info.fields else self.parent

    def _fields_from(self, owner: Source, fields: Sequence[str]) -> list[str]:
        return [name for name in fields if self._owner(name) is owner]

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        rows: Rows = {}
        for owner in (self.parent, self._added):
            if names := self._fields_from(owner, fields):
                rows |= owner.read(ids, names, leave)
        return {name: rows[name] for name in fields}

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        return self._owner("image").photo_sizes(ids)

    def bounds(self, name: str) -> tuple[int, int] | None:
        return self._owner(name).bounds(name)

    @property
    def remotes(self) -> Sequence[Remote]:
        return self.parent.remotes

    @property
    def labels_digest(self) -> str | None:
        return self._owner("label").labels_digest

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        return self.parent.fetch_ahead(ids, self._fields_from(self.parent, fields))

    @property
    def unselected(self) -> Source:
        # Callers read all the labels and a concatenation's parts from the result, so those must be current.
        is_stale = self._added.info.fields.keys() & {"label", PART}
        return self if is_stale else self.parent.unselected

    def origins(self, ids: np.ndarray) -> list[tuple[Hashable, np.ndarray]]:
        return self.parent.origins(ids)

    def _digest(self) -> str:
        return digest_of("with_columns", self.parent.digest, self._added.digest)


def _info_with(old: Info, added: Info) -> Info:
    """Returns the info of a source with more fields. A replaced field keeps its role, and nothing else."""
    label_names = {name: names for name, names in old.label_names.items() if name not in added.fields}
    info = dataclasses.replace(
        old, fields={**old.fields, **added.fields}, label_names={**label_names, **added.label_names}
    )
    if "label" in added.fields:
        info = dataclasses.replace(info, num_classes=added.num_classes, label_column=None)
    if BOX_LABELS in added.fields and added.label_names[BOX_LABELS] != old.label_names.get(BOX_LABELS):
        info = dataclasses.replace(info, category_ids=None)
    if "image" in added.fields:
        if encoded := [name for name, field in info.fields.items() if field.is_encoded]:
            raise ValueError(
                f"{encoded[0]!r} is stored with the encoded images, so 'image' cannot become an array alone. "
                "Replace both, or give the new images another name."
            )
        info = dataclasses.replace(info, pixel_range=None)
    affected = old.kinds.keys() if "image" in added.fields else added.fields.keys()
    return info_with_kinds(
        info, {name: kind for name, kind in old.kinds.items() if name in affected - {"image"}}
    )
